"""On a GPU: deblurring and CT beside DeepInverse, and small balls beside plain normal numbers."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch
from skimage import data, transform

import mapjax as mj
from tests.small_ball.cases import KEY, assert_agrees, gaussian, laplace

from . import deepinv_peer
from .imaging import judged
from .photographs import compute_minimum, problems, time_ours
from .timing import MissingError, Timing, count_steps, median_seconds, print_header, print_row

_COLUMNS = "mapjax", "DeepInverse FISTA", "ratio", "with CUDA graphs", "ratio"


def gpu() -> None:
    """Every table, on one card."""
    if jax.default_backend() != "gpu" or not torch.cuda.is_available():
        raise MissingError("JAX and PyTorch must both see a GPU")
    print(f"\n{torch.cuda.get_device_name()}, jax {jax.__version__}, torch {torch.__version__}")
    deblurring("cuda", (512, 2048))
    ct("cuda", 512, 180)
    balls("cuda", 10_000, 2**20)


def deblurring(device: str, sides: tuple[int, ...]) -> None:
    """Periodic blur and prior."""
    print_header("Besov deblurring", *_COLUMNS)
    for side in sides:
        for label, problem in problems("periodic", side):
            objective = deepinv_peer.objective(problem, device)
            minimum = compute_minimum(problem, objective)

            def excess(c: Any, objective: Callable = objective, minimum: float = minimum) -> float:
                return objective(c) / minimum - 1

            peer = deepinv_peer.fista(problem, device)
            _compare(f"{side}²; {label}", time_ours(problem, excess), peer, excess)


def ct(device: str, side: int, views: int) -> None:
    """The Shepp–Logan phantom, with about the attenuation and the noise of the tooth's scan."""
    print_header("Besov CT", *_COLUMNS)
    grid, angles, std = mj.Grid((side, side), 1.0), np.arange(views) * np.pi / views, 0.008
    radon = mj.operators.Radon(grid, angles, side)
    clean = radon(transform.resize(data.shepp_logan_phantom(), grid.shape) * 10 / side)
    sinogram = np.asarray(clean + std * jax.random.normal(KEY, clean.shape))
    likelihood = mj.likelihoods.Gaussian(radon, sinogram, std)
    for scale in (1e-6, 4e-6):
        prior = mj.priors.Besov(grid, 1.0, scale, boundary="periodic")
        ours, excess, _ = judged(mj.Posterior(prior, likelihood))

        def excess_at(c: torch.Tensor, excess: Callable[[np.ndarray], float] = excess) -> float:
            return excess(deepinv_peer.synthesise(c.double()).cpu().numpy())

        peer = deepinv_peer.tomography(sinogram, angles, std**2 / (side * scale), device)
        _compare(f"{side}², {views} views; scale {scale:g}", ours, peer, excess_at)


def _compare(
    label: str, ours: Timing, peer: deepinv_peer.Lasso, excess: Callable[[Any], float]
) -> None:
    """The peer's steps are counted in one run and timed in others, which no check holds up."""
    graphed = peer.graphed()
    step_count = count_steps(graphed, excess)
    if step_count is None:
        raise AssertionError("DeepInverse stopped short of the accuracy")
    cells = []
    for run in (peer, graphed):
        seconds = median_seconds(functools.partial(run, step_count, lambda _: None), 1)
        cells += [Timing(seconds, step_count), f"{seconds / ours.seconds:.1f}×"]
    print_row(label, ours, *cells)


def balls(device: str, dimension: int, samples: int) -> None:
    """Log-mass −1000. A rate counts the entries of every draw, and mirrored draws share noise."""
    count = samples * dimension // 32
    draws = {
        "jax.random.normal": functools.partial(jax.jit(jax.random.normal, static_argnums=1), KEY),
        "torch.randn": lambda shape: float(torch.randn(shape, device=device)[-1]),
    }
    rates = [count / median_seconds(functools.partial(draw, (count,))) for draw in draws.values()]
    beside = [f"of {name}'s {rate:.3g}" for name, rate in zip(draws, rates, strict=True)]
    print_header("ball", "default", f"{samples} draws", "entries a second", *beside)
    for build in (gaussian, laplace):
        case = build(dimension)
        radius = case.radius(-1000)
        calls = [functools.partial(case.estimate, radius, samples=n) for n in (None, samples)]
        for call in calls:
            assert_agrees(call(), case.exact(radius))
        default, seconds = map(median_seconds, calls)
        rate = samples * dimension / seconds
        shares = [f"{rate / plain:.2f}" for plain in rates]
        print_row(build.__name__, f"{default:#.3g} s", f"{seconds:#.3g} s", f"{rate:.3g}", *shares)
