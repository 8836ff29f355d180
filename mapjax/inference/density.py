"""A posterior as a plain log-density, in coordinates that suit a sampler."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Scalar

from ..draws import normals
from ..inputs import as_float, cast, shaped
from ..likelihoods.base import is_anchored, terms_of
from ..posterior import Posterior
from ..solvers import Solution
from ..solvers.preconditioners import equilibrate
from ..solvers.problem import Problem
from ..solvers.splitting.composite import needs_splitting
from ..summaries import summary
from ..transforms.axes import apply_matrix
from .solved import solved_value

_MOST_DIRECTIONS = 1024
_MOST_ENTRIES = 2**24  # Of the directions, which every evaluation reads.


class LogDensity(eqx.Module):
    """z ↦ min I − I(u(z)), where u is affine in the vector z, and z = 0 is the MAP estimate.

    The prior's standard coefficients are centre + scales · (z + Vᵀ (shrinkages · V z)).
    """

    problem: Problem
    centre: Array
    scales: Array
    directions: Float[Array, "k n"]
    shrinkages: Float[Array, " k"]
    minimum: Scalar

    @property
    def start(self) -> Float[Array, " n"]:
        """The z of the MAP estimate."""
        return jnp.zeros(self.centre.size, self.centre.dtype)

    def __call__(self, z: ArrayLike) -> Scalar:
        """The log-density, up to a constant."""
        return self.minimum - _objective(self.problem, self._coefficients(z))

    def value(self, z: ArrayLike) -> Array:
        """u. Use `jax.vmap` for a whole chain."""
        return self.problem.value(self._coefficients(z))

    def __repr__(self) -> str:
        return f"LogDensity(size={self.centre.size}, minimum={summary(self.minimum)})"

    def _coefficients(self, z: ArrayLike) -> Array:
        z = shaped(as_float(z, "z"), "z", (self.centre.size,)).astype(self.centre.dtype)
        along = self.shrinkages * apply_matrix(self.directions, z, 0)
        z += apply_matrix(self.directions.T, along, 0)
        return self.centre + self.scales * z.reshape(self.centre.shape)


def log_density(posterior: Posterior, solution: Solution) -> LogDensity:
    """The posterior's log-density, for BlackJAX, NumPyro or any other sampler.

    Its argument is scaled by the prior and by the curvature of Φ at the MAP estimate. With up to
    1,024 data or unknowns that is a whole matrix, which makes a linear Gaussian posterior standard
    normal. Otherwise it is a scale for each band of the prior's basis.

    Args:
        posterior: A model with a smooth Φ, and a prior that has draws.
        solution: What `solve` returned for it.
    """
    start = solved_value(posterior, solution), solution.coefficients
    if needs_splitting(posterior):
        raise ValueError(
            "`posterior` has bounds, complex values, a prior without draws, or Laplace or linear "
            "Poisson data, so it has no free coefficients to sample. Use `credible_region`."
        )
    return _scaled(posterior.specialised(posterior.dtype), *cast(start, posterior.dtype))


def _objective(problem: Problem, coefficients: Array) -> Scalar:
    return problem.smooth(coefficients) + problem.law.energy(coefficients)


@eqx.filter_jit
def _scaled(posterior: Posterior, value: Array, coefficients: Array) -> LogDensity:
    prior = posterior.prior
    problem = Problem(prior.law, prior.synthesis(), prior.mean, posterior.potential)
    centre = prior.starting_point(value, coefficients)
    hessian = jax.linearize(jax.grad(problem.smooth), centre)[1]

    def products(rows: Array) -> Array:
        return lax.map(lambda row: hessian(row.reshape(centre.shape)).ravel(), rows)

    rank, scales = min(centre.size, _data_count(posterior)), jnp.ones((), centre.dtype)
    if rank <= _MOST_DIRECTIONS and rank * centre.size <= _MOST_ENTRIES:
        # So many random products span all the directions that the data inform.
        probes = normals(jax.random.key(0), (int(rank), centre.size), centre.dtype)
        span = jnp.linalg.qr(products(probes).T)[0].T
        curvatures, turn = jnp.linalg.eigh(apply_matrix(span, products(span).T, 0))
        directions = apply_matrix(turn.T, span, 0)
    else:
        scales = lax.rsqrt(equilibrate(lambda x: x + hessian(x), problem.synthesis, centre))
        curvatures, directions = (jnp.zeros(s, centre.dtype) for s in [(0,), (0, centre.size)])
    shrinkages = lax.rsqrt(1 + jnp.maximum(curvatures, 0)) - 1
    return LogDensity(problem, centre, scales, directions, shrinkages, _objective(problem, centre))


def _data_count(posterior: Posterior) -> float:
    if not is_anchored(posterior.potential):
        return math.inf
    return sum(term.data.size for term in terms_of(posterior.potential))  # type: ignore[attr-defined]
