"""What users call, on a grid of any shape. Each call is a function of one array."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import mapjax as mj
from mapjax import likelihoods, operators, priors, small_ball

NOISE = 0.02
EVERY_WAY = ("jit", "vmap", "grad")
_quietly = functools.partial(mj.solve, progress=False)


class Call(NamedTuple):
    function: Callable[[Any], Any]
    argument: Any
    transformations: tuple[str, ...] = EVERY_WAY
    built: Callable[[Any], Any] | None = None
    """What turns the argument into the posterior that `function` takes."""


def scene(grid: mj.Grid) -> np.ndarray:
    """Blocks of random heights. They are as many cells wide on any large grid, so as hard."""
    side = min(37, max(grid.shape) // 3)
    heights = np.random.default_rng(0).random([n // side + 1 for n in grid.shape], np.float32)
    return heights[np.ix_(*(np.arange(n) // side for n in grid.shape))]


def _uniform(*shape: int) -> np.ndarray:
    return np.random.default_rng(1).random(shape, np.float32)


def _blur(grid: mj.Grid, boundary: str = "reflect") -> operators.Blur:
    return operators.Blur(grid, operators.gaussian_psf(1, grid.ndim, 3), boundary)


def _radon(grid: mj.Grid) -> operators.Radon:
    angles = np.linspace(0, np.pi, 30, endpoint=False)
    return operators.Radon(grid, angles, int(np.hypot(*grid.shape[-2:])) + 1)


def _sense(grid: mj.Grid) -> operators.Sense:
    phases = np.multiply.outer(np.arange(4), grid.centres.sum(-1))
    lines = np.broadcast_to(_uniform(grid.shape[-1]) < 0.5, grid.shape)
    return operators.Sense(grid, (np.exp(3j * phases) / 2).astype(np.complex64), lines)


def _places(grid: mj.Grid, count: int) -> np.ndarray:
    return (0.05 + 0.9 * _uniform(count, grid.ndim)) * grid.extent


def _besov(grid: mj.Grid, **options: Any) -> priors.Besov:
    """The same weight on every coefficient, at every size."""
    return priors.Besov(grid, grid.ndim / 2, 0.05 * max(grid.shape) ** (-grid.ndim / 2), **options)


def _matern(grid: mj.Grid, boundary: str = "free") -> priors.Matern:
    return priors.Matern(grid, 1.5, 3 * grid.spacing[0], 0.3, 0.5, boundary)


OPERATORS: dict[str, Callable[[mj.Grid], Any]] = {
    "Blur": _blur,
    "periodic Blur": functools.partial(_blur, boundary="periodic"),
    "Mask": lambda grid: operators.Mask(grid, _uniform(*grid.shape) < 0.7),
    "Points": lambda grid: operators.Points(grid, _places(grid, 50)),
    "Heat": lambda grid: operators.Heat(grid, grid.spacing[0] ** 2),
    "Radon": _radon,
    "Sense": _sense,
    "Darcy": lambda grid: operators.Darcy(grid, _places(grid, 20), 10.0),
    "tanh of Blur": lambda grid: jnp.tanh @ _blur(grid),
}
PRIORS: dict[str, Callable[[mj.Grid], Any]] = {
    "Besov": _besov,
    "periodic Besov": functools.partial(_besov, boundary="periodic"),
    "Matern": _matern,
    "neumann Matern": functools.partial(_matern, boundary="neumann"),
    "TotalVariation": lambda grid: priors.TotalVariation(
        grid, 0.05 * grid.spacing[0] ** (grid.ndim - 1)
    ),
    "ShiftInvariant": lambda grid: priors.ShiftInvariant(_besov(grid, wavelet="haar")),
    "Cauchy": lambda grid: priors.Cauchy.like(_besov(grid)),
}


def _model(grid: mj.Grid, prior: str, operator: str) -> tuple[Callable[[Any], mj.Posterior], Any]:
    """The map from data to a posterior, and data."""
    law, forward = PRIORS[prior](grid), OPERATORS[operator](grid)
    clean = np.asarray(forward(scene(grid)))
    std = NOISE * np.sqrt(np.mean(abs(clean) ** 2))
    data = clean + std * np.random.default_rng(2).standard_normal(clean.shape, np.float32)
    return lambda data: mj.Posterior(law, likelihoods.Gaussian(forward, data, std)), data


def _constructors(grid: mj.Grid) -> Call:
    psf = np.full((3,) * grid.ndim, 3.0**-grid.ndim)

    def build(data: Any) -> mj.Posterior:
        fit = likelihoods.Gaussian(operators.Blur(grid, psf), data, NOISE)
        return mj.Posterior(_besov(grid), fit)

    return Call(build, scene(grid), ())


def _sample(prior: str, grid: mj.Grid) -> Call:
    return Call(PRIORS[prior](grid).sample, jax.random.key(0), ("jit", "vmap"))


def _functional(prior: str, grid: mj.Grid) -> Call:
    return Call(PRIORS[prior](grid).onsager_machlup, jnp.asarray(scene(grid)))


def _product(name: str, grid: mj.Grid) -> Call:
    operator = OPERATORS[name](grid)
    adjoint = getattr(operator, "adjoint", lambda y: y)
    return Call(lambda u: adjoint(operator(u)), jnp.asarray(scene(grid)))


def _solve(prior: str, operator: str, grid: mj.Grid) -> Call:
    posterior, data = _model(grid, prior, operator)
    return Call(_quietly, data, built=posterior)


def _counts(grid: mj.Grid) -> Call:
    prior, blur = priors.TotalVariation(grid, 10 * grid.spacing[0] ** (grid.ndim - 1)), _blur(grid)
    counts = np.random.default_rng(2).poisson(1 + 100 * np.asarray(blur(scene(grid))))

    def posterior(counts: Any) -> mj.Posterior:
        return mj.Posterior(prior, likelihoods.Poisson(blur, counts, 1), (0, None))

    return Call(_quietly, counts.astype(np.float32), built=posterior)


def _tune(prior: str, operator: str, grid: mj.Grid) -> Call:
    posterior, data = _model(grid, prior, operator)
    return Call(functools.partial(mj.tune, progress=False), posterior(data), ())


def _deviations(prior: str, operator: str, grid: mj.Grid) -> Call:
    model, data = _model(grid, prior, operator)
    posterior, key = model(data), jax.random.key(0)

    def std(solution: mj.Solution) -> Any:
        return mj.laplace_approximation(posterior, solution, key=key, progress=False).std

    return Call(std, _quietly(posterior), ())


def _noise(grid: mj.Grid) -> Call:
    return Call(mj.estimate_noise, _model(grid, "Besov", "Blur")[1], ())


def _minimisers(prior: str, operator: str, grid: mj.Grid) -> Call:
    posterior, data = _model(grid, prior, operator)
    return Call(mj.minimisers, posterior(data), ())


def _ball(prior: str, grid: mj.Grid) -> Call:
    law, key = PRIORS[prior](grid), jax.random.key(0)
    draw = np.asarray(law.sample(key))
    centre, norm = jnp.broadcast_to(law.mean, grid.shape), small_ball.Lp(2)
    radius = np.linalg.norm(draw - centre) / 2

    def log_mass(centre: Any) -> Any:
        return small_ball.log_mass(law, centre, radius, norm=norm, key=key)

    return Call(log_mass, centre + 0.1 * (draw - centre))


def _each(label: str, call: Callable[..., Call], *rows: str) -> dict[str, Any]:
    return {f"{label}: {row}": functools.partial(call, *row.split(", ")) for row in rows}


CALLS: dict[str, Callable[[mj.Grid], Call]] = {
    "constructors": _constructors,
    "estimate_noise": _noise,
    **_each("sample", _sample, "Besov", "Matern", "neumann Matern"),
    **_each("onsager_machlup", _functional, "Besov", "TotalVariation"),
    **_each("product", _product, *list(OPERATORS)[:-1]),
    **_each(
        "solve",
        _solve,
        "Besov, Blur",
        "periodic Besov, periodic Blur",
        "Besov, Sense",
        "Besov, Radon",
        "Cauchy, Blur",
        "Matern, Points",
        "Matern, Mask",
        "neumann Matern, Blur",
        "neumann Matern, tanh of Blur",
        "neumann Matern, Darcy",
        "TotalVariation, Blur",
        "ShiftInvariant, Blur",
    ),
    "solve: TotalVariation, Poisson": _counts,
    **_each(
        "tune",
        _tune,
        "Besov, Blur",
        "TotalVariation, Blur",
        "neumann Matern, Blur",
        "Matern, Points",
        "Matern, Radon",
        "Matern, Sense",
    ),
    **_each("std", _deviations, "neumann Matern, Blur", "Matern, Points"),
    **_each("minimisers", _minimisers, "Cauchy, Blur", "neumann Matern, Darcy"),
    **_each("log_mass", _ball, "Besov"),
}
