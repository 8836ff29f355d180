"""Print the benchmarks as Markdown tables. Cells give seconds, with the steps in brackets."""

import argparse
import importlib

from .timing import MissingError

# Each name is a function of that module, unless another follows a colon.
MODULES = {
    "periodic": "deblurring",
    "edges": "deblurring",
    "fresh": "deblurring",
    "gpu": "gpu",
    "matern": "matern",
    "wavelets": "wavelets",
    "scaling": "scaling",
    "gradients": "gradients",
    "batch": "gradients",
    "projectors": "imaging",
    "ct": "imaging",
    "mri": "imaging",
    "variation": "imaging",
    "stack": "imaging",
    "darcy": "groundwater",
    "aquifers": "groundwater",
    "evidence": "uncertainty",
    "deviations": "uncertainty",
    "tuning": "tuning",
    "risks": "tuning",
    "wiener": "tuning",
    "tuning_cost": "tuning",
    "noise": "tuning",
    "robustness": "robustness:measure_robustness",
    "evidence_robustness": "evidence_robustness:measure_robustness",
    "balls": "balls",
    "tubes": "balls",
    "errors": "balls",
    "coverage": "balls",
    "small": "calls",
    "large": "calls",
    "primes": "calls",
    "awkward": "calls",
    "loops": "calls",
    "random_models": "random_models",
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument(
        "names", nargs="*", metavar="name", help=f"of {', '.join(MODULES)}; by default all"
    )
    names = parser.parse_args().names or list(MODULES)
    if unknown := set(names) - set(MODULES):
        parser.error(f"no benchmark is called {', '.join(unknown)}")
    for name in names:
        module_name, _, function_name = MODULES[name].partition(":")
        try:
            getattr(importlib.import_module(f"benchmarks.{module_name}"), function_name or name)()
        except MissingError as error:
            print(f"\nSkipped {name}: {error}.")
        except ModuleNotFoundError as error:
            print(f'\nSkipped {name}: {error}. The peers come with `pip install ".[benchmarks]"`.')
