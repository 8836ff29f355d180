"""The Gaussian that has a posterior's mode and its curvature there."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray, Scalar

from ..inputs import as_count, as_number, cast
from ..likelihoods import Gaussian
from ..likelihoods.base import evaluate, terms_of
from ..pairs import as_pair, by_parts, from_pair
from ..posterior import Posterior
from ..progress import counted
from ..solvers import Solution
from ..summaries import summarised
from .gaussian.choice import deviation_of, is_gaussian
from .gaussian.deviations import AbstractDeviation, Budget
from .gaussian.refitting import NO_CONVERGENCE
from .keys import as_key
from .solved import solved_value


@summarised
class Spread(NamedTuple):
    """The mean and standard deviation of a quantity, from draws.

    Attributes:
        mean: Its mean, whose own standard error is `std` / √samples.
        std: Its standard deviation.
        std_error: The standard error of `std`.
    """

    mean: Array
    std: Array
    std_error: Array


@summarised
@dataclasses.dataclass(frozen=True, eq=False)
class LaplaceApproximation:
    """The result of `laplace_approximation`. Each attribute is computed when it is first read.

    Attributes:
        mean: The MAP estimate.
    """

    mean: Array
    _deviation: AbstractDeviation = dataclasses.field(repr=False)
    _log_peak: float = dataclasses.field(repr=False)
    _budget: Budget = dataclasses.field(repr=False)

    @property
    def std(self) -> Array:
        """The standard deviation of each value of u: √E abs(u − mean)²."""
        return self._pointwise.std

    @property
    def std_error(self) -> Array:
        """The Monte Carlo standard error of each entry of `std`. It is zero if that is exact."""
        return self._pointwise.std_error

    @property
    def log_evidence(self) -> Scalar:
        """log ∫ exp(−Φ) dμ₀, plus the logarithm of each `Gaussian` likelihood's normaliser.

        Under Gaussian noise this is the log-density of the data.
        """
        return self._like_mean(self._log_peak - self._log_determinant[0] / 2)

    @property
    def log_evidence_error(self) -> Scalar:
        """The Monte Carlo standard error of `log_evidence`. It is zero if that is exact."""
        return self._like_mean(self._log_determinant[1] / 2)

    def sample(self, key: PRNGKeyArray) -> Array:
        """One draw of u. It runs under `jit` and `vmap`, and is NaN if its solve fails."""
        return _draws(self.mean, self._deviation, key[None])[0]

    def spread(self, function: Callable[[Array], Any]) -> Spread:
        """The mean and standard deviation of `function(u)`, one number or an array, from draws.

        Every call uses the same draws, one at a time, so `function` need not be written in JAX.
        """
        if not callable(function):
            raise TypeError(f"`function` must be a function of u, not {type(function).__name__}.")

        def quantity(u: Array) -> np.ndarray:
            value = np.asarray(as_number(function(u), "function(u)"))
            return value.astype(np.result_type(value, np.float64))

        keys, centre = self._deviation.keys(self._budget), quantity(self.mean)
        first, second, fourth = 0 * centre, 0 * centre.real, 0 * centre.real
        for own in counted(keys, "draws", self._budget.progress):
            draws = _draws(self.mean, self._deviation, own)
            if not np.isfinite(np.asarray(draws)).all():
                raise RuntimeError(NO_CONVERGENCE)
            for u in draws:
                # About the value at the mode, so that a large mean cancels nothing.
                change = quantity(u) - centre
                square = abs(change) ** 2
                first, second, fourth = first + change, second + square, fourth + square * square
        count = keys.shape[0] * keys.shape[1]
        first, second, fourth = first / count, second / count, fourth / count
        std = np.sqrt(np.maximum(second - abs(first) ** 2, 0) * count / (count - 1))
        error = np.sqrt(np.maximum(fourth - second**2, 0) / count) / (2 * std + (std == 0))
        return Spread(*map(self._like_mean, (centre + first, std, error)))

    @functools.cached_property
    def _pointwise(self) -> Spread:
        variance = self._deviation.variance()
        if variance is None:
            return self.spread(lambda u: u)
        std = np.sqrt(np.sum(variance, 0) if jnp.iscomplexobj(self.mean) else variance)
        return Spread(self.mean, self._like_mean(std), self._like_mean(np.zeros_like(std)))

    @functools.cached_property
    def _log_determinant(self) -> tuple[float, float]:
        value, error = self._deviation.log_determinant(self._budget)
        if not math.isfinite(value):
            raise RuntimeError(NO_CONVERGENCE)
        return value, error

    def _like_mean(self, value: Any) -> Any:
        return cast(np.asarray(value, np.result_type(value, 1.0)), jnp.finfo(self.mean.dtype).dtype)


def laplace_approximation(
    posterior: Posterior,
    solution: Solution,
    *,
    key: PRNGKeyArray,
    samples: int = 240,
    progress: bool | None = None,
) -> LaplaceApproximation:
    """The Gaussian whose mean is the MAP estimate and whose precision is the Hessian of I there.

    For a linear forward map and Gaussian noise it is the posterior itself. Results are exact where
    the problem diagonalises or has few data or few unknowns. Otherwise they come from draws, with a
    Monte Carlo error that is reported, however many directions the data inform.

    Args:
        posterior: A model with a Gaussian prior and a smooth Φ.
        solution: What `solve` returned for it.
        key: The source of the draws behind `std`, `spread` and `log_evidence`.
        samples: How many draws those use. The relative error of a standard deviation is
            1 / √(2 samples), which by default is 4.6%.
        progress: Whether to show progress bars. By default one appears after two seconds.

    Raises:
        ValueError: The posterior has no curvature at its mode, or `solution` is not its mode.
    """
    mean = cast(solved_value(posterior, solution), posterior.dtype)
    budget = Budget(as_key(key), as_count(samples, "samples", 2), progress)
    _check_curved(posterior, np.asarray(mean))
    specialised, objective = posterior.specialised(posterior.dtype), float(solution.objective)
    if not math.isclose(_objective(specialised, solution), objective, rel_tol=0.01, abs_tol=0.01):
        raise ValueError("`solution` belongs to another posterior. Solve this one, as tuned.")
    log_peak = _log_normaliser(posterior) - objective
    deviation = deviation_of(specialised, mean)
    return LaplaceApproximation(mean, deviation, log_peak, budget)


def _check_curved(posterior: Posterior, value: np.ndarray) -> None:
    instead = "For a log-concave posterior, `credible_region` needs only the MAP value."
    if not is_gaussian(posterior.prior):
        raise ValueError(
            f"`posterior` has a {type(posterior.prior).__name__} prior that is not Gaussian, so "
            f"the curvature at the mode does not give its spread. {instead}"
        )
    if any(getattr(term, "fits_exactly", False) for term in terms_of(posterior.potential)):
        raise ValueError(f"`posterior` has a likelihood with a kink at each datum. {instead}")
    if posterior.bounds is not None:
        low, high = cast(posterior.bounds, value.dtype)
        if np.any((value <= np.asarray(low)) | (value >= np.asarray(high))):
            raise ValueError(f"`solution` touches the `bounds`, which no Gaussian has. {instead}")


@eqx.filter_jit
def _objective(posterior: Posterior, solution: Solution) -> Scalar | float:
    """I at the solution's coefficients."""
    prior = posterior.prior
    synthesis = prior.synthesis()
    if solution.coefficients.shape != synthesis.size:
        return math.nan
    standard = cast(solution.coefficients, posterior.dtype) / prior.coefficient_scales()
    u = prior.mean + by_parts(synthesis, standard)
    return evaluate(posterior.potential, u) + prior.law.energy(abs(standard))


def _log_normaliser(posterior: Posterior) -> float:
    terms = [term for term in terms_of(posterior.potential) if isinstance(term, Gaussian)]
    parts = 2 if posterior.has_complex_data else 1
    return parts * sum(term.log_normaliser() for term in terms)


@eqx.filter_jit
def _draws(mean: Array, deviation: AbstractDeviation, keys: PRNGKeyArray) -> Array:
    def draw(key: PRNGKeyArray) -> Array:
        u = as_pair(mean) + deviation.draw(key)
        return from_pair(u) if jnp.iscomplexobj(mean) else u

    return draw(keys[0])[None] if len(keys) == 1 else jax.vmap(draw)(keys)
