"""Draws and the determinant of a Hessian that is known only by its products.

With a nonlinear Φ the Hessian is no sum of squares, so no perturbed problem gives a draw. Instead
a symmetric R undoes its stiffest directions, and for M = R H R and white noise z,

    R M^(−½) z is a draw,                 M^(−½) = ∫ √t (M + t)⁻¹ d log t / π,
    log det H = E zᵀ log(M) z − 2 log det R,   log M = ∫ t ((1 + t)⁻¹ − (M + t)⁻¹) d log t.

One run of conjugate gradients solves for every shift t at once. R need not be accurate, so the
result stays right however many directions the data inform: only the number of steps grows.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray, Scalar

from ...draws import normals, random_signs
from ...priors import AbstractPrior
from ...priors.synthesis import AbstractSynthesis
from ...progress import counted
from ...solvers.method import dot, square_norm
from ...transforms.axes import apply_matrix
from .deviations import AbstractDeviation, Budget
from .linearisation import Paired

_SPACING = 2.0  # In log t. The trapezoid rule's error is then about exp(−2π² / spacing) = 5e-5.
_SHIFTS = np.exp(np.arange(-18, 31, _SPACING))
_MOST_DIRECTIONS = 256
_MOST_ENTRIES = 2**26
_MOST_STEPS = 20_000


class _Search(NamedTuple):
    """Conjugate gradients for M x = z. The residual of each shift is `share` times its own."""

    residual: Array
    direction: Array
    length: Scalar
    turn: Scalar
    share: Array
    shrinkage: Array
    """Of each share, in the last step."""
    directions: Array
    root: Array
    """M^(−½) z, so far."""
    forms: Array
    """zᵀ (M + t)⁻¹ z for each shift, so far."""
    steps: Array


class Curved(AbstractDeviation):
    """H = I + Sᵀ Φ″ S, with R = I + directionsᵀ diag(shrinkage − 1) directions."""

    synthesis: AbstractSynthesis
    second: Callable[[Array], tuple[Array]]
    directions: Float[Array, "k n"]
    shrinkage: Float[Array, " k"]

    @staticmethod
    @eqx.filter_jit
    def of(prior: AbstractPrior, paired: bool, second: Callable[[Array], tuple[Array]]) -> "Curved":
        """From products with Φ″. Two rounds of the power method find the stiffest directions."""
        synthesis = Paired(prior.synthesis()) if paired else prior.synthesis()
        size, dtype = math.prod(synthesis.size), prior.mean.dtype
        count = max(1, min(size, _MOST_DIRECTIONS, _MOST_ENTRIES // size))
        start = normals(jax.random.key(0), (count, size), dtype)
        rough = Curved(synthesis, second, start, jnp.ones(count, dtype))

        def power_step(_: int, state: tuple[Array, Array]) -> tuple[Array, Array]:
            rows = jnp.linalg.qr(state[0].T)[0].T
            return lax.map(rough._data_term, rows, batch_size=min(count, rough.batch)), rows

        images, rows = lax.fori_loop(0, 3, power_step, (start, start))
        curvatures, axes = jnp.linalg.eigh(apply_matrix(rows, images, 1))
        shrinkage = lax.rsqrt(1 + jnp.maximum(curvatures, 0))
        return Curved(synthesis, second, apply_matrix(axes.T, rows, 0), shrinkage)

    @property
    def batch(self) -> int:
        return max(1, min(16, 2**21 // self.directions.shape[1]))

    def draw(self, key: PRNGKeyArray) -> Array:
        noise = normals(key, self.directions.shape[1:], self.directions.dtype)
        coefficients = self._shrunk(self._functions(noise)[0])
        return self.synthesis(coefficients.reshape(self.synthesis.size))

    def log_determinant(self, budget: Budget) -> tuple[float, float]:
        keys = self.keys(budget)
        forms = np.ravel([_forms(self, own) for own in counted(keys, "evidence", budget.progress)])
        known = -2 * np.log(np.asarray(self.shrinkage, float)).sum()
        return known + forms.mean(dtype=float), forms.std(ddof=1) / math.sqrt(forms.size)

    def _data_term(self, x: Array) -> Array:
        u = self.synthesis(x.reshape(self.synthesis.size))
        return self.synthesis.adjoint(self.second(u)[0]).ravel()

    def _shrunk(self, x: Array) -> Array:
        parts = (self.shrinkage - 1) * apply_matrix(self.directions, x, 0)
        return x + apply_matrix(self.directions.T, parts, 0)

    def _functions(self, z: Array) -> tuple[Array, Scalar]:
        """M^(−½) z and zᵀ log(M) z, or NaN if M is not positive definite."""
        shifts = _SHIFTS.astype(z.dtype)
        weights = _SPACING / math.pi * np.sqrt(shifts)
        # The goal is absolute: each direction starts with a residual of about 1.
        goal = min(0.01, 1e-5 * z.size)

        def going(search: _Search) -> Array:
            return (square_norm(search.residual) > goal) & (search.steps < _MOST_STEPS)

        def step(s: _Search) -> _Search:
            shrunk = self._shrunk(s.direction)
            image = self._shrunk(shrunk + self._data_term(shrunk))
            size, curvature = square_norm(s.residual), dot(s.direction, image)
            length = jnp.where(curvature > 0, size / curvature, jnp.nan)
            residual = s.residual - length * image
            turn = square_norm(residual) / size
            shrinkage = 1 / (1 + length * (shifts + s.turn / s.length * (1 - s.shrinkage)))
            lengths, share = length * shrinkage, s.share * shrinkage
            return _Search(
                residual=residual,
                direction=residual + turn * s.direction,
                length=length,
                turn=turn,
                share=share,
                shrinkage=shrinkage,
                directions=share[:, None] * residual
                + (turn * shrinkage**2)[:, None] * s.directions,
                root=s.root + jnp.sum((weights * lengths)[:, None] * s.directions, 0),
                forms=s.forms + lengths * s.share**2 * size,
                steps=s.steps + 1,
            )

        one, ones = jnp.ones((), z.dtype), jnp.ones(len(shifts), z.dtype)
        copies = jnp.outer(ones, z)
        start = _Search(z, z, one, 0 * one, ones, ones, copies, 0 * z, 0 * ones, jnp.int32(0))
        end = lax.while_loop(going, step, start)
        form = _SPACING * dot(shifts, square_norm(z) / (1 + shifts) - end.forms)  # type: ignore[arg-type]
        found = jnp.where(square_norm(end.residual) <= goal, one, jnp.nan)
        return found * end.root, found * form


@eqx.filter_jit
def _forms(curved: Curved, keys: PRNGKeyArray) -> Array:
    def form(key: PRNGKeyArray) -> Scalar:
        directions = curved.directions
        signs = random_signs(key, directions.shape[1:], directions.dtype)
        return curved._functions(signs)[1]

    return jax.vmap(form)(keys)
