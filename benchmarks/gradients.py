"""The value and gradient of a loss on a deblurred image, beside unrolled ADMM."""

import bisect
import functools
import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import mapjax as mj

from . import unrolled_peer
from .photographs import CASES, PSFS, photograph
from .problem import Blurring
from .timing import Timing, format_ratio, median_seconds, print_header, print_row

GRADIENT_ACCURACY = 0.02
STD = 0.01
PEER_PENALTIES = 2.5, 5.0, 10.0, 20.0
MAX_PEER_STEPS = 1280
Parameters = dict[str, Array]


def solved(parameters: Parameters, **options: object) -> mj.Solution:
    grid = mj.Grid(parameters["data"].shape)
    prior = mj.priors.Besov(grid, 1.0, parameters["scale"], boundary="periodic")
    blur = mj.operators.Blur(grid, parameters["psf"], "periodic")
    likelihood = mj.likelihoods.Gaussian(blur, parameters["data"], STD)
    return mj.solve(mj.Posterior(prior, likelihood), **options)


def differentiated(restore: Callable[[Parameters], Array], truth: np.ndarray) -> Callable:
    def loss(parameters: Parameters) -> tuple[Array, Array]:
        value = restore(parameters)
        return jnp.sum((value - truth.astype(value.dtype)) ** 2), value

    return jax.jit(jax.value_and_grad(loss, has_aux=True))


def distance(found: Array, exact: np.ndarray) -> float:
    return float(np.linalg.norm(np.array(found) - exact) / np.linalg.norm(exact))


def find_peer_settings(
    compute_peer_error: Callable[[float, int], float], accuracy: float
) -> tuple[float, int]:
    """Return the penalty with the least error after 80 steps, and its steps to `accuracy`."""
    penalty = min(PEER_PENALTIES, key=lambda penalty: compute_peer_error(penalty, 80))
    upper_bound = 80
    while compute_peer_error(penalty, upper_bound) > accuracy:
        upper_bound *= 2
        if upper_bound > MAX_PEER_STEPS:
            raise AssertionError(
                f"The peer's error is above {accuracy} at {upper_bound // 2} steps."
            )
    step_counts = range(unrolled_peer.CHUNK_SIZE, upper_bound + 1, unrolled_peer.CHUNK_SIZE)
    index = bisect.bisect_left(
        step_counts, True, key=lambda count: compute_peer_error(penalty, count) <= accuracy
    )
    return penalty, step_counts[index]


def measure_peer_error(
    parameters: Parameters,
    truth: np.ndarray,
    reference: Parameters,
    penalty: float,
    step_count: int,
) -> float:
    return compute_error(run_peer(parameters, truth, penalty, step_count)[1], reference)


def run_peer(
    parameters: Parameters, truth: np.ndarray, penalty: float, step_count: int
) -> tuple[Array, Parameters]:
    def compute_loss(parameters: Parameters) -> Array:
        image = unrolled_peer.run_admm(parameters, STD, penalty, step_count)
        return jnp.sum((image - truth.astype(image.dtype)) ** 2)

    return jax.value_and_grad(compute_loss)(parameters)


def compute_error(gradient: Parameters, reference: Parameters) -> float:
    return max(distance(gradient[name], reference[name]) for name in reference)


@jax.enable_x64()
def compute_reference(parameters: Parameters, truth: np.ndarray) -> tuple[np.ndarray, Parameters]:
    """Return the value and the gradient of a tight solve in float64."""
    tight = differentiated(lambda t: solved(t, tol=1e-7).value, truth)
    (_, value), gradient = jax.device_get(tight(jax.tree.map(np.float64, parameters)))
    return value, gradient


def time_alone(parameters: Parameters, exact: np.ndarray, accuracy: float) -> Timing:
    """A plain solve, stopped from outside once its value is as near to the exact one."""
    run = jax.jit(lambda t, steps: solved(t, tol=1e-9, max_steps=steps, throw=False).value)
    steps = 20
    while steps < 2000 and distance(run(parameters, steps), exact) > accuracy:
        steps += steps // 10
    return Timing(median_seconds(lambda: run(parameters, steps)), steps)


def compare(parameters: Parameters, truth: np.ndarray) -> list[object]:
    exact, reference = compute_reference(parameters, truth)
    default = differentiated(lambda t: solved(t).value, truth)
    (_, value), gradient = default(parameters)
    error = compute_error(gradient, reference)
    if not error <= GRADIENT_ACCURACY:
        raise AssertionError("mapjax stopped short of the accuracy")
    ours = median_seconds(lambda: default(parameters))
    # Rounding keeps float32 from coming much nearer than the polished value does.
    alone = time_alone(parameters, exact, 1.5 * distance(value, exact))
    plain = jax.jit(lambda t: solved(t).value)
    cells = [f"{ours:.3f} s", f"{error:.2%}", alone, f"{ours / alone.seconds:.1f}×"]
    cells.append(f"{ours / median_seconds(lambda: plain(parameters)):.1f}×")
    peer_error = functools.cache(
        functools.partial(measure_peer_error, parameters, truth, reference)
    )
    for accuracy in (error, GRADIENT_ACCURACY):
        penalty, step_count = find_peer_settings(peer_error, accuracy)
        run = functools.partial(run_peer, parameters, truth, penalty, step_count)
        peer = Timing(median_seconds(run, 1), step_count)
        cells += [peer, format_ratio(peer, Timing(ours, 0))]
    return cells


def gradients() -> None:
    """With respect to the data, the PSF and the prior's scale."""
    columns = ["error", "solve as accurate", "cost", "in default solves"]
    columns += ["unrolled ADMM", "ratio", "at 2%", "ratio"]
    print_header("value and gradient", "mapjax", *columns)
    for side, (image, name, _, scale) in itertools.product((256, 512), CASES[:2]):
        truth = photograph(image).reshape(side, 512 // side, side, -1).mean((1, 3))
        psf = np.asarray(PSFS[name]())
        data = Blurring(psf, truth.shape, "periodic")(truth)
        data += STD * np.random.default_rng(0).normal(size=data.shape)
        parameters = {"data": data, "psf": psf, "scale": scale * 512 / side}
        parameters = jax.tree.map(lambda x: jnp.array(x, np.float32), parameters)
        print_row(f"{side}²; {image}; {name}", *compare(parameters, truth))


def batch() -> None:
    """`vmap` over 64 tiles of 64², beside a loop over the same compiled function."""
    tiles = photograph("camera").reshape(8, 64, 8, 64).swapaxes(1, 2).reshape(64, 64, 64)
    psf = mj.operators.gaussian_psf(1.5)
    blur = mj.operators.Blur(mj.Grid((64, 64)), psf, "periodic")
    data = jax.vmap(blur)(tiles) + STD * np.random.default_rng(0).normal(size=tiles.shape)

    def restore(data: Array) -> Array:
        return solved({"data": data, "psf": psf, "scale": 1e-3}).value

    def compare(function: Callable[[Array], object]) -> list[str]:
        one, every, members = jax.jit(function), jax.jit(jax.vmap(function)), list(data)
        calls = (lambda: every(data), lambda: [one(member) for member in members])
        # Taking turns keeps a drift in the machine's speed out of so close a ratio.
        mapped, looped = np.median([list(map(median_seconds, calls)) for _ in range(3)], 0)
        return [f"{mapped:.3f} s", f"{looped:.3f} s", f"{looped / mapped:.2f}×"]

    print_header("64 problems of 64²", "vmap", "loop", "ratio")
    print_row("solve", *compare(restore))
    print_row("value and gradient", *compare(jax.value_and_grad(lambda y: restore(y).var())))
