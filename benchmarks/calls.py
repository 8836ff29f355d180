"""The time of everything that users call: first and later, eager and transformed, small and large.

`python -m benchmarks.calls TABLE PATTERN` prints the rows whose names match a regular expression.
"""

import gc
import math
import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import mapjax as mj

from .catalogue import CALLS, EVERY_WAY, NOISE, OPERATORS, PRIORS, Call, scene
from .timing import print_header, print_row

_LONG, _TOO_LONG = 2, 60  # Seconds.
SMALL = 10, 10
PAIRS = [((1024, 1024), (1000, 1500)), ((64, 128, 128), (97, 131, 60))]
PRIMES = (1024, 1024), (1009, 1511)
LARGE = [
    "constructors|estimate_noise|sample: (Besov|Matern)|product: (?!Mask|Points)",
    "solve: (Besov, Blur|periodic|Matern, Points)|neumann Matern, Blur",
]


class Times(NamedTuple):
    first: float
    later: float
    steps: int | None

    def __str__(self) -> str:
        steps = f" ({self.steps})" if self.steps else ""
        later = "" if math.isnan(self.later) else f", {_brief(self.later)}"
        return f"{self.first:.1f} s{later}{steps}"


def _brief(seconds: float) -> str:
    value, unit = (1e3 * seconds, "ms") if seconds < 0.995 else (seconds, "s")
    return f"{float(f'{value:.2g}'):g} {unit}"


def _seconds(function: Callable[[Any], Any], argument: Any) -> tuple[float, Any]:
    began = time.perf_counter()
    result = jax.block_until_ready(function(argument))
    return time.perf_counter() - began, result


def _transformed(call: Call, way: str, members: int) -> tuple[Callable[[Any], Any], Any]:
    def whole(argument: Any) -> Any:
        return call.function(call.built(argument) if call.built else argument)

    def loss(argument: Any) -> Any:
        result = whole(argument)
        return jnp.sum(abs(getattr(result, "value", result)) ** 2)

    if way == "eager":
        return call.function, call.built(call.argument) if call.built else call.argument
    if way == "vmap":
        return jax.jit(jax.vmap(whole)), jnp.stack([call.argument] * members)
    ways = {"rebuilt": whole, "jit": jax.jit(whole), "grad": jax.jit(jax.grad(loss))}
    return ways[way], call.argument


def _later(function: Callable[[Any], Any], argument: Any) -> float:
    times: list[float] = []
    while sum(times) < 0.3:
        times.append(_seconds(function, argument)[0])
    return statistics.median(times)


def measure(call: Call, way: str = "eager", members: int = 8) -> Times:
    """With nothing compiled; and then the median over 0.3 s, for each member of a batch.

    A transformed call is compiled apart, so that a long one need run only once. An eager one that
    takes over a minute is not repeated.
    """
    function, argument = _transformed(call, way, members)
    jax.clear_caches()
    compiling = 0.0
    if way in EVERY_WAY:
        compiling, _ = _seconds(lambda x: function.lower(x).compile(), argument)
    running, result = _seconds(function, argument)
    if not all(np.isfinite(x).all() for x in jax.tree.leaves(getattr(result, "value", result))):
        raise RuntimeError(f"the {way} call failed")
    steps = int(result.steps) if way == "eager" and hasattr(result, "steps") else None
    if not compiling and running > _TOO_LONG:
        return Times(running, math.nan, steps)
    later = running if compiling and running > _LONG else _later(function, argument)
    return Times(compiling + running, later / (members if way == "vmap" else 1), steps)


def _rows(pattern: str) -> Iterator[tuple[str, Callable[[mj.Grid], Call]]]:
    return (row for row in CALLS.items() if re.search(pattern, row[0]))


def _label(shape: tuple[int, ...]) -> str:
    return " × ".join(map(str, shape))


def small(pattern: str = "") -> None:
    """100 unknowns. A "rebuilt" solve makes its likelihood and posterior from NumPy data."""
    print_header(_label(SMALL), "eager", "rebuilt", *EVERY_WAY)
    for name, build in _rows(pattern):
        call = build(mj.Grid(SMALL))
        eager = measure(call)
        rebuilt = _brief(_later(*_transformed(call, "rebuilt", 1))) if call.built else ""
        others = [measure(call, way) if way in call.transformations else "" for way in EVERY_WAY]
        print_row(name, eager, rebuilt, *others)


def _awkward(pattern: str, pairs: list[Any]) -> None:
    print_header("eager", *(cell for pair in pairs for cell in (*map(_label, pair), "ratio")))
    for name, build in _rows(pattern):
        cells = []
        for even, odd in pairs:
            a, b = (measure(build(mj.Grid(shape))) for shape in (even, odd))
            cells += [a, b, f"{b.later / math.prod(odd) / (a.later / math.prod(even)):.1f}×"]
        print_row(name, *cells)


def large(pattern: str = "|".join(LARGE)) -> None:
    """Awkward shapes beside powers of two. The ratio is that of the later times per unknown."""
    _awkward(pattern, PAIRS)


def primes(pattern: str = "periodic Blur|Heat|solve: neumann Matern, Blur") -> None:
    """The worst lengths for an FFT."""
    _awkward(pattern, [PRIMES])


def cell(name: str, way: str, *shape: str) -> None:
    """One call, in a batch of two if it is mapped."""
    print(measure(CALLS[name](mj.Grid(tuple(map(int, shape)))), way, 2))


def _apart(name: str, way: str, shape: tuple[int, ...], minutes: str) -> str:
    """The `cell` from a process of its own, which can be stopped."""
    command = [sys.executable, "-m", "benchmarks.calls", "cell", name, way, *map(str, shape)]
    try:
        return subprocess.check_output(command, text=True, timeout=60 * float(minutes)).strip()
    except subprocess.TimeoutExpired:
        return f"> {minutes} min"


def awkward(pattern: str = "", minutes: str = "3") -> None:
    """Every way of calling at the awkward shapes, for so many `minutes` each. All take hours."""
    began = time.perf_counter()
    subprocess.check_call([sys.executable, "-c", "import mapjax"])
    importing = time.perf_counter() - began
    first = measure(CALLS["solve: Besov, Blur"](mj.Grid((512, 512)))).first
    print(f"\n`import mapjax` takes {importing:.1f} s, and a first 512² deblurring {first:.1f} s.")
    for _, shape in PAIRS:
        print_header(_label(shape), "eager", *EVERY_WAY)
        for name, build in _rows(pattern):
            ways = "eager", *build(mj.Grid(SMALL)).transformations
            cells = {way: _apart(name, way, shape, minutes) for way in ways}
            print_row(name, *(cells.get(way, "") for way in ("eager", *EVERY_WAY)))


def _held() -> np.ndarray:
    """Resident bytes, arrays and Python objects."""
    gc.collect()
    resident = subprocess.check_output(["ps", "-o", "rss=", "-p", str(os.getpid())])
    return np.array([1024 * int(resident), len(jax.live_arrays()), len(gc.get_objects())])


def loops() -> None:
    """What the process gains over 1,000 solves at 16², after as many that let allocators settle."""
    grid, random = mj.Grid((16, 16)), np.random.default_rng(0)
    blur, truth = OPERATORS["Blur"](grid), scene(grid)

    def new_function() -> Callable[[Any], Any]:
        gain = np.full(grid.shape, random.uniform(0.5, 1), np.float32)
        return lambda u: jnp.tanh(gain * blur(u))

    print_header("1,000 solves", "resident memory", "arrays", "objects")
    for label, prior, forward in [
        ("New data and prior", "Besov", lambda: OPERATORS["Blur"](grid)),
        ("New data and prior, by splitting", "TotalVariation", lambda: blur),
        ("New data, prior and lambda", "neumann Matern", new_function),
    ]:
        for count in (1000, 1000):
            before = _held()
            for _ in range(count):
                function = forward()
                data = function(truth) + NOISE * random.standard_normal(grid.shape, np.float32)
                fit = mj.likelihoods.Gaussian(function, data, NOISE)
                mj.solve(mj.Posterior(PRIORS[prior](grid), fit), progress=False)
        resident, arrays, objects = _held() - before
        print_row(label, f"{resident / 2**20:+.1f} MiB", arrays, objects)


if __name__ == "__main__":
    tables = {table.__name__: table for table in (small, large, primes, awkward, cell)}
    tables[sys.argv[1]](*sys.argv[2:])
