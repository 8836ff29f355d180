"""The slope of the evidence of a linear Gaussian model: diagonal, dense, or from solves.

The whitened data, less what the mean predicts, are r ~ N(0, K) with K = I + B Bᵀ. With α = K⁻¹ r,
the derivative of −log evidence by a parameter of K is expected − observed, where

    expected = ½ tr(K⁻¹ K′),        observed = ½ αᵀ K′ α,

and for a parameter of the mean, which predicts x, they are 0 and αᵀ x. The Hessian is near the
"average information" Vᵀ K⁻¹ V, where the columns of V are K′ α / √2 and x, which needs no trace.
"""

import abc
import math
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import lax
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from ...inputs import cast
from ...pairs import as_pair
from ...posterior import Posterior
from ...transforms.axes import apply_matrix, pad_to
from .linearisation import Linearisation, linearise, matrix_of
from .newton import Slope
from .parameters import Layout
from .promotion import promote_to_float64
from .refitting import NO_CONVERGENCE, Refitter
from .structure import covariance_of, eigensystem, is_padded

_SMALL_GRID = 2**15


class Family(eqx.Module):
    """The models that a vector of parameters picks from."""

    base: Linearisation
    levels: list[Array | None]
    seen: Bool[Array, " m"]
    """Which data there are. A mask, in the likelihood or the operator, leaves rows of zeros."""
    layout: Layout = eqx.field(static=True)

    @staticmethod
    def of(posterior: Posterior, u: Any, layout: Layout) -> "Family":
        """The family around the linearisation at `u` of a specialised posterior."""
        base = linearise(posterior, u)
        return Family(base, layout.levels(posterior.potential), _seen(base), layout)

    def at(self, vector: Array) -> Linearisation:
        """The model with these parameters."""
        factors = self.layout.inflations(self.levels, vector)
        model = self.base.quieter([1 / factor for factor in factors])
        return Linearisation(self.layout.prior_at(model.prior, vector), model.misfits, model.paired)

    def with_prior(self, prior: Any) -> "Family":
        """The same data under another prior."""
        base = Linearisation(prior, self.base.misfits, self.base.paired)
        return Family(base, self.levels, self.seen, self.layout)

    def log_noise(self, vector: Any) -> Float[Array, " m"]:
        """The logarithm of the factor on the noise of each datum."""
        factors = zip(self.layout.inflations(self.levels, vector), self.base.misfits, strict=True)
        return jnp.concatenate([jnp.full(m.data.shape, jnp.log(f)).ravel() for f, m in factors])

    def log_scales(self, vector: Array) -> Array:
        """The logarithm of the factor on each coefficient, to within a constant."""
        if not self.layout.counts.length:
            return jnp.sum(self.layout.split(vector).size)
        return jnp.log(self.layout.prior_at(self.base.prior, vector).synthesis().scales)  # type: ignore[attr-defined]

    def rates(self, vector: Array) -> tuple[list[Array], list[Array]]:
        """The derivatives of `log_scales` and `log_noise`, each by its own parameters."""
        size, length, noise, _ = self.layout.split(np.eye(len(vector), dtype=vector.dtype))
        prior = [jnp.ones((), vector.dtype) for _ in size]
        prior += [jax.jvp(self.log_scales, (vector,), (unit,))[1] for unit in length]
        return prior, [self.seen * jax.jvp(self.log_noise, (vector,), (unit,))[1] for unit in noise]

    def predictions(self, model: Linearisation) -> Float[Array, "k m"]:
        """The x of each parameter of the mean."""
        return lax.map(lambda u: model.whitened(model.lifted(u)), self.layout.patterns(model.prior))


@eqx.filter_jit
def _seen(model: Linearisation) -> Bool[Array, " m"]:
    like = model.lifted(model.prior.mean)
    # Any values will do that no operator cancels, and random ones cost more.
    image = model.whitened(2 + jnp.sin(jnp.arange(like.size, dtype=like.dtype)).reshape(like.shape))
    return (image != 0) | (jnp.concatenate([m.whitening(m.data) for m in model.misfits]) != 0)


class _Terms(NamedTuple):
    expected: Any
    """For the parameters of K alone."""
    observed: Any
    information: Any


class AbstractSlopes(abc.ABC):
    """The slope of the evidence, as `maximise` takes it."""

    family: Family
    tolerance: float = 0.01
    """The gain in log evidence that is not worth another slope."""

    @abc.abstractmethod
    def terms(self, vector: np.ndarray, fresh: bool) -> _Terms:
        """The parts of the slope, with the information at least if it must be `fresh`."""

    def __call__(self, vector: np.ndarray, fresh: bool) -> Slope:
        terms = jax.tree.map(lambda x: np.asarray(x, float), self.terms(vector, fresh))
        if not all(np.isfinite(x).all() for x in jax.tree.leaves(terms)):
            raise RuntimeError(NO_CONVERGENCE)
        expected, observed, information = terms
        expected = np.append(expected, np.zeros(len(vector) - len(expected)))
        if information is not None:
            # If a variance is too small by a ratio, the information is too large by this much for
            # one step in its logarithm to mend it.
            ratio = np.divide(observed, expected, np.ones_like(vector), where=expected > 0)
            ratios = self.family.layout.split(np.clip(ratio, 1e-6, 1e12))
            ratios.length[:] = ratios.size[0] if ratios.size.size else 1
            root = np.sqrt(scipy.special.exprel(-np.log(np.concatenate(ratios))))
            information = information * np.outer(root, root)
        return Slope(expected - observed, information)


class DiagonalSlopes(AbstractSlopes):
    """K is diagonal in the prior's basis."""

    def __init__(self, family: Family, gains: Array):
        self.family, self.fixed = family, (gains, *_in_basis(family))
        # In float32, the rounding of a slope grows with the number of its terms.
        self.tolerance += 1e-7 * gains.size

    def terms(self, vector: np.ndarray, fresh: bool) -> _Terms:
        return _diagonal_terms(self.family, self.fixed, vector.astype(self.fixed[0].dtype))


@eqx.filter_jit
def _in_basis(family: Family) -> tuple[Array, Array]:
    fit = family.base.fit()
    basis = fit.synthesis.as_expansion().basis  # type: ignore[union-attr]
    vectors = jnp.concatenate([fit.target[None], family.predictions(family.base)])
    vectors = lax.map(lambda x: basis.forward(x.reshape(basis.shape)).ravel(), vectors)
    return vectors[0], vectors[1:]


@eqx.filter_jit
def _diagonal_terms(family: Family, fixed: tuple[Array, ...], vector: Any) -> _Terms:
    gains, target, predictions = fixed
    scales = family.layout.prior_at(family.base.prior, vector).synthesis().scales  # type: ignore[attr-defined]
    signal, noise = (gains * scales**2).ravel(), jnp.exp(2 * family.log_noise(vector))
    weights = lax.rsqrt(signal + noise)
    means = zip(family.layout.split(vector).mean, predictions, strict=True)
    errors = weights * (target - sum(mean * x for mean, x in means))
    of_prior, of_noise = family.rates(vector)
    halves = [rate.ravel() * signal * weights**2 for rate in of_prior]
    halves += [rate * noise * weights**2 for rate in of_noise]
    # All at once, since XLA would repeat the work above for each separate sum.
    rows = jnp.stack(
        [errors, *(math.sqrt(2) * h * errors for h in halves), *(weights * predictions)]
    )
    products = apply_matrix(rows, rows, 1)
    return _from_products([jnp.sum(half) for half in halves], products[0, 1:], products[1:, 1:])


def _from_products(expected: Any, with_data: Any, information: Any) -> _Terms:
    """From Vᵀ α and Vᵀ K⁻¹ V."""
    shares = np.where(np.arange(len(with_data)) < len(expected), math.sqrt(0.5), 1)
    return _Terms(expected, shares.astype(with_data.dtype) * with_data, information)


class DenseSlopes(AbstractSlopes):
    """K is a matrix, in float64."""

    def __init__(self, family: Family):
        with jax.enable_x64():
            base, levels = promote_to_float64(family.base), cast(family.levels, np.float64)
            self.family = Family(base, levels, family.seen, family.layout)
            self.spectra = _spectra(self.family)
        self.tolerance += 1e-4 * family.base.rows
        self.lengths: Any = None
        self.grams: list[np.ndarray] = []

    def terms(self, vector: np.ndarray, fresh: bool) -> _Terms:
        size, lengths, _, _ = self.family.layout.split(vector)
        with jax.enable_x64():
            if not np.array_equal(lengths, self.lengths):
                self.lengths, self.grams = (
                    lengths,
                    list(map(np.asarray, _grams(self.family, self.spectra, vector))),
                )
            target, predictions, noise, rates = jax.device_get(_rows(self.family, vector))
        # Every product is SciPy's or `einsum`'s: NumPy's BLAS has threads that fight with SciPy's.
        (gram, *changes), factor = self.grams, math.exp(2 * size.sum())
        covariance = factor * gram
        covariance[np.diag_indices_from(gram)] += noise
        root, failed = scipy.linalg.lapack.dpotrf(covariance.T, overwrite_a=True)
        if failed:
            raise RuntimeError(NO_CONVERGENCE)
        alpha, matrices = scipy.linalg.lapack.dpotrs(root, target)[0], [gram] * size.size + changes
        halves = [factor * np.einsum("ij,j", matrix, alpha) for matrix in matrices]
        halves += [rate * noise * alpha for rate in rates]
        columns = np.array([*(math.sqrt(2) * half for half in halves), *predictions])
        information = np.einsum("ij,jk", columns, scipy.linalg.lapack.dpotrs(root, columns.T)[0])
        # Only one triangle is filled, and each entry off its diagonal stands for two.
        inverse = scipy.linalg.lapack.dpotri(root, overwrite_c=True)[0].T
        inverse[np.diag_indices_from(gram)] /= 2
        expected = [2 * factor * np.einsum("ij,ij", inverse, matrix) for matrix in matrices]
        expected += [2 * np.sum(inverse.diagonal() * rate * noise) for rate in rates]
        return _from_products(expected, np.einsum("ij,j", columns, alpha), information)


@eqx.filter_jit
def _spectra(family: Family) -> Float[Array, "m n"] | None:
    """The rows of W A in the prior's `eigensystem`, where a product of those beats transforms."""
    base, fit = family.base, family.base.fit()
    costly = (base.rows > 400 and base.cells > 512) or base.rows * base.cells > 2**23
    if costly or base.paired or fit.has_cheap_gram or not family.layout.counts.length:
        return None
    basis, _ = eigensystem(base.prior)
    return matrix_of(
        lambda row: as_pair(basis.forward(pad_to(fit.back_project(row), basis.shape))), fit.target
    )


@eqx.filter_jit
def _grams(family: Family, spectra: Array | None, vector: Any) -> list[Array]:
    """B Bᵀ and half its derivative by each length, at the size and noise that the base has."""
    layout = family.layout

    def gram(vector: Array) -> Array:
        prior = layout.prior_at(family.base.prior, vector)
        if spectra is None:
            return family.base.fit(covariance_of(prior)).gram()
        eigenvalues = eigensystem(prior)[1].ravel()
        weights = jnp.tile(eigenvalues, spectra.shape[1] // len(eigenvalues))
        return apply_matrix(spectra * weights, spectra, 1)

    units = layout.split(np.eye(len(vector))).length
    vector = vector * units.sum(0)
    pairs = [jax.jvp(gram, (vector,), (unit / 2,)) for unit in units]
    return [pairs[0][0] if pairs else gram(vector), *(change for _, change in pairs)]


@eqx.filter_jit
def _rows(family: Family, vector: Any) -> tuple[Array, Array, Array, list[Array]]:
    predictions = family.predictions(family.base)
    target = family.base.fit().target - family.layout.split(vector).mean @ predictions
    return target, predictions, jnp.exp(2 * family.log_noise(vector)), family.rates(vector)[1]


class ProbedSlopes(AbstractSlopes):
    """The traces are estimated from solves, with the same probes at every point.

    With Γ = I − H⁻¹ and the rates h of the scales, expected = tr(h Γ) and observed = ξᵀ h ξ.
    """

    def __init__(self, family: Family, keys: PRNGKeyArray):
        self.family, self.keys, self.tolerance = family, keys, 0.1 + 2e-5 * family.base.rows
        self.fitted: list[Array] = []
        """The coefficients, times their scales, that last fitted the data and each x."""
        self.probes: list[Array] = []
        self.probed: list[Array] = []

    def terms(self, vector: np.ndarray, fresh: bool) -> _Terms:
        prior = self.family.base.prior
        self.family = self.family.with_prior(self._padded(prior, vector))
        model, scales, rates, predictions = _at(self.family, vector.astype(prior.mean.dtype))
        refit = _refitter(model)
        zeros, tol = jnp.zeros(refit.fit.size, scales.dtype), np.array(1.5e-3, scales.dtype)

        def fitted(target: Array, start: Array = zeros, slack: int = 1) -> tuple[Array, Array]:
            return refit(zeros, target, slack * tol, start)

        if not self.fitted or self.fitted[0].shape != zeros.shape:
            self.fitted = [zeros] + [scales * fitted(x, slack=30)[0] for x in predictions]
            self.probes = refit.probes(self.keys)
            self.probed = [zeros] * len(self.probes)
        start, *extensions = (x / scales for x in self.fitted)
        point, errors = fitted(refit.fit.target, start)
        self.fitted[0] = scales * point

        traces, no_target = [], jnp.zeros_like(errors)
        for index, probe in enumerate(self.probes):
            solved, image = refit(probe, no_target, refit.tolerance(0.1), self.probed[index])
            self.probed[index] = solved
            traces.append(_traces(refit, rates, probe, solved, image))
        columns, with_data = _columns(refit, rates, predictions, extensions, point, errors)
        if not fresh:
            return _from_products(np.mean(traces, 0), with_data, None)
        starts = [math.sqrt(2) * rate * point for rate in rates[0]]
        starts += [zeros] * len(rates[1]) + extensions
        images = [fitted(column, start, 3) for column, start in zip(columns, starts, strict=True)]
        return _from_products(np.mean(traces, 0), with_data, _products(images))

    def _padded(self, prior: Any, vector: np.ndarray) -> Any:
        """A new padding compiles anew, which on a small grid costs more than room to spare does."""
        layout, roomy = self.family.layout, vector.copy()
        if not is_padded(prior) or prior.grid.size > _SMALL_GRID:
            return layout.padded(prior, vector)
        lengths = layout.split(roomy).length
        if self.probes and lengths.size and np.all(np.exp(lengths) <= prior.max_length):
            return prior
        lengths += math.log(1.5)
        return layout.padded(prior, roomy)


@eqx.filter_jit
def _at(family: Family, vector: Any) -> tuple[Linearisation, Array, Any, list[Array]]:
    model, scales = family.at(vector), jnp.exp(family.log_scales(vector))
    return model, scales, family.rates(vector), list(family.predictions(model))


@eqx.filter_jit
def _refitter(model: Linearisation) -> Refitter:
    return Refitter(model.problem())


@eqx.filter_jit
def _traces(refit: Refitter, rates: Any, probe: Array, solved: Array, image: Array) -> Array:
    """tr(h Γ), and for the rates n of the noise tr(n (I − B H⁻¹ Bᵀ)). `image` is B H⁻¹ probe."""
    of_prior = [jnp.sum(rate * probe * (probe - solved)) for rate in rates[0]]
    of_noise = [jnp.sum(rate * (1 - refit.fit(probe) * image)) for rate in rates[1]]
    return jnp.array(of_prior + of_noise)


@eqx.filter_jit
def _columns(
    refit: Refitter,
    rates: Any,
    predictions: list[Array],
    extensions: list[Array],
    point: Array,
    errors: Array,
) -> tuple[list[Array], Array]:
    """V, and Vᵀ α, where α = −errors and Bᵀ α = point.

    A sum over α would magnify the error of the solve. So as much of each column as can be is
    written B c, and summed over the point. For the mean, c is an `extension`, and any will do.
    """
    fit, root = refit.fit, math.sqrt(2)
    columns = [root * fit(rate * point) for rate in rates[0]]
    columns += [-root * rate * errors for rate in rates[1]]
    products = [root * jnp.sum(rate * point**2) for rate in rates[0]]
    products += [root * jnp.sum(rate * errors**2) for rate in rates[1]]
    for x, extension in zip(predictions, extensions, strict=True):
        products.append(jnp.sum(extension * point) + jnp.sum((fit(extension) - x) * errors))
    return columns + predictions, jnp.array(products)


@eqx.filter_jit
def _products(images: list[tuple[Array, Array]]) -> Array:
    """Vᵀ K⁻¹ V, in the form that stays positive, and errs to second order, if solves are rough."""
    rows = jnp.stack([jnp.append(x, errors) for x, errors in images])
    return apply_matrix(rows, rows, 1)
