"""The law of u − its mean under a Gaussian posterior, held in whichever form is cheap."""

import abc
import math
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray, Scalar

from ...draws import normals, random_signs
from ...inputs import cast
from ...priors.synthesis import AbstractSynthesis, Expansion, Triangular
from ...progress import counted
from ...solvers.method import dot, square_norm
from ...solvers.problem import tabulate
from ...transforms import Cells
from ...transforms.axes import apply_matrix
from .linearisation import Linearisation
from .promotion import promote_to_float64
from .refitting import NO_CONVERGENCE, Refitter
from .structure import covariance_of


class Budget(NamedTuple):
    """What a Monte Carlo estimate is given."""

    key: PRNGKeyArray
    samples: int
    progress: bool | None


class AbstractDeviation(eqx.Module):
    """S ξ, for ξ ~ N(0, H⁻¹), where H is the Hessian of I in the coefficients."""

    @abc.abstractmethod
    def draw(self, key: PRNGKeyArray) -> Array:
        """One draw."""

    @abc.abstractmethod
    def log_determinant(self, budget: Budget) -> tuple[float, float]:
        """log det H, and its standard error."""

    def variance(self) -> Array | np.ndarray | None:
        """That of each value, where it can be had without draws."""
        return None

    @property
    def batch(self) -> int:
        """How many draws are best made at once."""
        return 1

    def keys(self, budget: Budget) -> PRNGKeyArray:
        """One row for each batch."""
        return jax.random.split(budget.key, (math.ceil(budget.samples / self.batch), self.batch))


class Diagonal(AbstractDeviation):
    """H is diagonal."""

    root: Expansion
    total: Scalar

    @staticmethod
    @eqx.filter_jit
    def of(model: Linearisation, gains: Array) -> "Diagonal":
        """From the result of `diagonal_gains`."""
        prior: Expansion = model.prior.synthesis().as_expansion()  # type: ignore[assignment]
        curvature = gains * prior.scales**2
        root = Expansion(prior.basis, prior.scales / jnp.sqrt(1 + curvature), prior.window)
        return Diagonal(root, jnp.sum(jnp.log1p(curvature)))

    def draw(self, key: PRNGKeyArray) -> Array:
        return self.root(normals(key, self.root.size, self.total.dtype))

    def log_determinant(self, budget: Budget) -> tuple[float, float]:
        return float(self.total), 0

    def variance(self) -> Array | None:
        return _variance(self.root, self.root.window, self.total.dtype)


class Dense(AbstractDeviation):
    """There are few values, so a square root of their covariance is held as a matrix."""

    root: Float[Array, "n n"]
    total: np.ndarray
    shape: tuple[int, ...] = eqx.field(static=True)

    def __init__(self, covariance: np.ndarray, hessian: Array, like: Array):
        """From the prior's covariance and the Hessian of Φ."""
        # A prior's covariance may be singular, so Cholesky's method will not do for it.
        variances, axes = scipy.linalg.eigh(covariance, driver="evd")
        prior = axes * np.sqrt(np.maximum(variances, 0))
        whole = np.eye(like.size) + prior.T @ np.asarray(hessian, float) @ prior
        try:
            factor = np.linalg.cholesky(whole)
        except np.linalg.LinAlgError:
            raise RuntimeError(NO_CONVERGENCE) from None
        root = scipy.linalg.solve_triangular(factor, prior.T, lower=True).T
        self.root, self.shape = cast(root, like.dtype), like.shape
        self.total = np.asarray(2 * np.log(factor.diagonal()).sum())

    def draw(self, key: PRNGKeyArray) -> Array:
        noise = normals(key, (len(self.root),), self.root.dtype)
        return apply_matrix(self.root, noise, 0).reshape(self.shape)

    def log_determinant(self, budget: Budget) -> tuple[float, float]:
        return float(self.total), 0

    def variance(self) -> np.ndarray:
        return np.sum(np.asarray(self.root, float) ** 2, 1).reshape(self.shape)


class Perturbed(AbstractDeviation):
    """A draw is the minimiser of the problem in which noise stands for the data and the mean."""

    model: Linearisation
    refit: Refitter

    @classmethod
    def of(cls, model: Linearisation) -> Self:
        """With the solver prepared."""
        return cls(model, _weakened(model, np.ones((), model.prior.mean.dtype))[0])

    def draw(self, key: PRNGKeyArray) -> Array:
        fit, keys = self.refit.fit, jax.random.split(key)
        pull = normals(keys[0], fit.size, fit.dtype)
        target = normals(keys[1], (fit.rows,), fit.dtype)
        return fit.synthesis(self.refit(pull, target, self.refit.tolerance(1), 0 * pull)[0])

    def log_determinant(self, budget: Budget) -> tuple[float, float]:
        # log det H = ∫ tr(t Bᵀ B (I + t Bᵀ B)⁻¹) d log t, up to t = 1. Unlike Lanczos's method,
        # this can use the preconditioner. The integrand is analytic within π of the real line.
        dtype = self.refit.fit.dtype
        trace = float(_weakened(self.model, np.ones((), dtype))[1])
        span = math.log(10 * trace + 10)
        nodes, weights = np.polynomial.legendre.leggauss(2 + math.ceil(0.6 * span))
        # Below the range the integrand is nearly ∝ t, so the rest is its value at the end.
        nodes, weights = np.append(span * (nodes - 1) / 2, -span), np.append(span * weights / 2, 1)
        count = max(2, budget.samples // len(nodes))
        keys, traces = jax.random.split(budget.key, (len(nodes), count)), []
        for node, own in zip(counted(nodes, "evidence", budget.progress), keys, strict=True):
            refit, _ = _weakened(self.model, np.array(math.exp(node / 2), dtype))
            traces.append([float(_informed(refit, key)) for key in own])
        variances = np.var(traces, 1, ddof=1) / count
        return weights @ np.mean(traces, 1), math.sqrt(weights**2 @ variances)


class FewData(Perturbed):
    """Kriging's formulas, in float64: they subtract, and the result may be a small remainder."""

    def log_determinant(self, budget: Budget) -> tuple[float, float]:
        with jax.enable_x64():
            return 2 * np.log(np.diag(_factor(promote_to_float64(self.model)))).sum(), 0

    def variance(self) -> np.ndarray | None:
        if self.model.rows * self.model.cells > 2**27:  # Draws would cost less.
            return None
        with jax.enable_x64():
            model = promote_to_float64(self.model)
            variance = _kriging_variance(model, _factor(model))
            return None if variance is None else np.maximum(np.asarray(variance), 0)


@eqx.filter_jit
def _weakened(model: Linearisation, factor: Any) -> tuple[Refitter, Scalar]:
    """For B times `factor`: its solver, and a rough tr Bᵀ B."""
    refit = Refitter(model.quieter([factor] * len(model.misfits)).problem())
    signs = random_signs(jax.random.key(0), (model.rows,), factor.dtype)
    return refit, square_norm(refit.fit.adjoint(signs))


def _informed(refit: Refitter, key: PRNGKeyArray) -> Scalar:
    """An estimate of tr(I − H⁻¹), the number of directions that the data inform."""
    fit, probe = refit.fit, refit.probe(key)
    solved, _ = refit(probe, jnp.zeros_like(fit.target), refit.tolerance(0.003), 0 * probe)
    return dot(probe, probe - solved)


@eqx.filter_jit
def _factor(model: Linearisation) -> Float[Array, "m m"]:
    gram = model.fit(covariance_of(model.prior)).gram()
    return jnp.linalg.cholesky(gram + jnp.eye(len(gram)))


@eqx.filter_jit
def _kriging_variance(model: Linearisation, factor: Float[Array, "m m"]) -> Array | None:
    covariance = covariance_of(model.prior)
    prior, fit = _variance(covariance, model.prior.shape, factor.dtype), model.fit(covariance)
    if prior is None:
        return None

    def less_explained(variance: Array, row: Array) -> tuple[Array, None]:
        return variance - fit.synthesis(fit.adjoint(row)) ** 2, None

    rows = jax.scipy.linalg.solve_triangular(factor, jnp.eye(len(factor)), lower=True)
    prior = jnp.stack([prior, prior]) if model.paired else prior
    return lax.scan(less_explained, prior, rows)[0]


@eqx.filter_jit
def _variance(
    synthesis: AbstractSynthesis, shape: tuple[int, ...], dtype: np.dtype
) -> Array | None:
    """The diagonal of S Sᵀ, where it is cheap."""
    size, expansion = math.prod(shape), synthesis.as_expansion()
    if (entries := synthesis.entries()) is not None:
        cells = jnp.indices(shape).reshape(len(shape), size, 1).transpose(1, 2, 0)
        return jax.vmap(entries)(cells, cells).reshape(shape)
    if expansion is not None and isinstance(expansion.basis, Cells):
        return expansion.scales**2
    if isinstance(synthesis, Triangular):
        return jnp.sum(synthesis.root**2, 1).reshape(shape)
    if size > 2**13:
        return None

    def entry(unit: Array) -> Scalar:
        return square_norm(synthesis.adjoint(unit.reshape(shape)))

    return tabulate(entry, jnp.arange(size), size, size, dtype).reshape(shape)
