"""Finding coordinates in which a least-squares misfit is diagonal."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Scalar

from ..operators.convolution import Convolution
from ..transforms import AbstractBasis, Cells, HalfSpectrum, Trigonometric
from ..transforms.axes import apply_matrix, pad_to
from ..transforms.trigonometric import squared
from .cropped import Cropped
from .method import quotient, square_norm
from .misfits import AbstractMisfit, Diagonal, Weighted
from .problem import LeastSquares
from .quadratic import Either, Quadratic


class _Torus(eqx.Module):
    """The Fourier coefficients of u with its surroundings."""

    convolution: Convolution

    def forward(self, u: Array) -> Array:
        extended = self.convolution.extend(u * self.convolution.overlap**-0.5)
        return HalfSpectrum(self.convolution.period).forward(extended)

    def inverse(self, spectrum: Array) -> Array:
        extended = HalfSpectrum(self.convolution.period).inverse(spectrum)
        return self.convolution.fold(extended) * self.convolution.overlap**-0.5

    def coverage(self, dtype: DTypeLike) -> Array | int:
        convolution = self.convolution
        if convolution.overlap == 1:
            return 1
        return (
            convolution.fold(convolution.extend(jnp.ones(convolution.shape, dtype)))
            / convolution.overlap
        )


class _Rows(eqx.Module):
    """An orthonormal basis for the rows of B, as combinations of them."""

    fit: LeastSquares
    combinations: Float[Array, "m k"]

    def forward(self, coefficients: Array) -> Array:
        return apply_matrix(self.combinations.T, self.fit(coefficients), 0)

    def inverse(self, x: Array) -> Array:
        return self.fit.adjoint(apply_matrix(self.combinations, x, 0))


class _StoredRows(eqx.Module):
    """The same basis as a matrix. Its rounding is then the same at every step, and not noise."""

    vectors: Float[Array, "k *size"]

    def forward(self, coefficients: Array) -> Array:
        return jnp.tensordot(self.vectors, coefficients, coefficients.ndim, precision="highest")

    def inverse(self, x: Array) -> Array:
        return jnp.tensordot(x, self.vectors, 1, precision="highest")


def filtered_quadratic(fit: LeastSquares, unit: Scalar) -> Quadratic | Either | None:
    """The misfit as a function of u / unit, if its terms are filters that share a frame."""
    filterings = fit.filterings()
    if filterings is None:
        return None
    convolutions = [c for c, _ in filterings if c is not None]
    if 0 < len(convolutions) < len(filterings) or len({c.layout for c in convolutions}) > 1:
        return None
    weights = [gain for _, gain in filterings]
    targets = fit.targets()

    if not convolutions:
        cells = Cells(targets[0].shape)
        return Quadratic(
            cells.forward, cells.inverse, _merged([unit * w for w in weights], targets)
        )

    first = convolutions[0]
    gains = [unit * c.overlap**0.5 * c.gains() for c in convolutions]
    torus, misfit = _Torus(first), _misfit(HalfSpectrum(first.period), gains, weights, targets)
    general = Quadratic(torus.forward, torus.inverse, misfit, torus.coverage(fit.dtype))
    if not all(c.may_be_mirrored for c in convolutions):
        return general
    cosines = Trigonometric(first.shape, "neumann")
    misfit = _misfit(cosines, [unit * c.cosine_gains() for c in convolutions], weights, targets)
    symmetric = Quadratic(cosines.forward, cosines.inverse, misfit)
    if all(c.mirrored for c in convolutions):
        return symmetric
    return Either(jnp.all(jnp.array([c.is_mirrored() for c in convolutions])), symmetric, general)


def _misfit(
    basis: AbstractBasis, gains: list[Array], weights: list[Array], targets: list[Array]
) -> AbstractMisfit:
    """Σ ½ ‖weights · corner(basis⁻¹(gain · X)) − target‖², in the cheapest form that holds it."""
    if all(weight.ndim == 0 for weight in weights):
        scaled = [weight * gain for weight, gain in zip(weights, gains, strict=True)]
        if all(target.shape == basis.shape for target in targets):
            return _merged(scaled, [basis.forward(target) for target in targets])
        if len(targets) == 1 and Cropped.suits(basis.shape, targets[0].shape):
            return Cropped(scaled[0], HalfSpectrum(basis.shape), targets[0])

    def weighted(gain: Array, weight: Array, target: Array) -> tuple[Array, ...]:
        weight = jnp.broadcast_to(weight, target.shape)
        typical = quotient(jnp.sum(weight**2), jnp.sum(weight), 1)
        precision = pad_to((weight / typical) ** 2, basis.shape)
        data = pad_to(quotient(typical * target, weight), basis.shape)
        # Data that a Mask hides from the model still add a constant to the misfit.
        return typical * gain, precision, data, square_norm(jnp.where(weight > 0, 0, target)) / 2

    gain, precision, data, constants = map(
        jnp.stack, zip(*map(weighted, gains, weights, targets), strict=True)
    )
    return Weighted(gain, basis, precision, data, jnp.sum(constants))


def _merged(gains: list[Array], targets: list[Array]) -> Diagonal:
    """Σ ½ ‖gain · X − target‖², as one such term with a real gain."""
    pairs = list(zip(gains, targets, strict=True))
    gain = jnp.sqrt(sum(squared(g) for g in gains))
    target = functools.reduce(jnp.add, (quotient(g.conj(), gain) * t for g, t in pairs))
    constant = sum(square_norm(t - quotient(g, gain) * target) for g, t in pairs) / 2
    return Diagonal(gain, target, constant)


def dense_quadratic(fit: LeastSquares) -> Quadratic:
    """The misfit as a function of ξ, along the singular vectors of B.

    Only the left vectors are kept, and the frame applies B itself. So rounding in the factorisation
    can slow the iteration, but it does not move the minimiser.
    """
    if fit.rows <= fit.columns:
        values, vectors = jnp.linalg.eigh(fit.gram())
    else:
        vectors, values, _ = jnp.linalg.svd(fit.transpose().T, full_matrices=False)
        values = values**2
    # Raised by their rounding, the singular values cannot make the frame lengthen a vector.
    precision = jnp.finfo(fit.dtype)
    gain = jnp.sqrt(abs(values) + 10 * precision.eps * jnp.max(values) + precision.tiny**0.5)
    target = apply_matrix(vectors.T, fit.target, 0)
    constant = square_norm(fit.target - apply_matrix(vectors, target, 0)) / 2
    rows: _Rows | _StoredRows = _Rows(fit, vectors / gain)
    if len(gain) * fit.columns <= 2**23:
        rows = _StoredRows(jax.vmap(rows.inverse)(jnp.eye(len(gain), dtype=fit.dtype)))
    return Quadratic(rows.forward, rows.inverse, Diagonal(gain, target, constant))
