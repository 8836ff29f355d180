"""Default settings on 500 random models, each beside an independent minimum.

If MAPJAX_LOG names a file, each outcome is added to it, and a later run goes on from there.
`python -m benchmarks.random_models FIRST LAST` takes other seeds.
"""

import collections
import json
import os
import statistics
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
from tqdm import tqdm

from tests.drawn import ACCURACY, SHARING, form_of, outcome

from .timing import print_header, print_row

RESULTS = "converged", "failed", "false"

type Outcome = dict[str, Any]


def random_models(seeds: range = range(500)) -> None:
    """The count of each result, by each trait of a model; then every model that fell short."""
    outcomes = list(_outcomes(seeds, Path(os.environ.get("MAPJAX_LOG", os.devnull))))
    for trait in ("prior", "forward", "noise", "bounds", "precision"):
        groups = collections.defaultdict(list)
        for each in outcomes:
            groups[getattr(form_of(each["seed"]), trait)].append(each)
        print_header(trait, *RESULTS, "median steps", "most steps", "largest excess")
        for name, group in sorted(groups.items()):
            _print_group(name, group)
    _print_group("all", outcomes)

    print_header("seed", "model", "result", "why")
    for each in outcomes:
        if "why" in each or each["result"] == "false" or abs(each["excess"]) > ACCURACY:
            why = each.get("why") or "excess {excess:.1e}, rounding {rounding:.1e}".format(**each)
            print_row(each["seed"], form_of(each["seed"]), each["result"], why)


def _outcomes(seeds: range, log: Path) -> Iterator[Outcome]:
    with log.open("a+", buffering=1) as file:
        file.seek(0)
        known = {each["seed"]: each for each in map(json.loads, file)}
        for seed in tqdm(seeds, leave=False):
            if seed not in known:
                if seed % (8 * SHARING) == 0:  # A process may hold only so many memory maps.
                    jax.clear_caches()
                known[seed] = outcome(seed)
                print(json.dumps(known[seed]), file=file)
            yield known[seed]


def _print_group(name: str, group: list[Outcome]) -> None:
    counts = collections.Counter(each["result"] for each in group)
    steps = [each["steps"] for each in group]
    excess = max(abs(each.get("excess", 0)) for each in group)
    cells = round(statistics.median(steps)), max(steps), f"{excess:.1e}"
    print_row(name, *(counts[result] for result in RESULTS), *cells)


if __name__ == "__main__":
    random_models(range(int(sys.argv[1]), int(sys.argv[2]) + 1))
