"""The dot-product test of a SciPy or PyLops `LinearOperator`, which also finds its true dtypes."""

from typing import NamedTuple, Protocol

import jax
import numpy as np
from jax.typing import DTypeLike

from ..inputs import complex_of, default_float

# Two vectors on each side give four inner products, so that a wrong adjoint cannot pass by chance.
PROBE_COUNT = 2
# Relative error that roundoff may explain. An operator may compute in float32 whatever it returns.
TOLERANCE = float(np.finfo(np.float32).eps) ** 0.5


class HostOperator(Protocol):
    """The interface that SciPy's and PyLops' `LinearOperator` share."""

    shape: tuple[int, int]
    dtype: DTypeLike

    def matvec(self, x: np.ndarray) -> np.ndarray:
        """A x."""

    def rmatvec(self, y: np.ndarray) -> np.ndarray:
        """Aᴴ y."""


class ProbeResult(NamedTuple):
    """Whether A returns complex values, and whether it takes them.

    A real FFT returns them but does not take them.
    """

    has_complex_range: bool
    has_complex_domain: bool


def probe_operator(operator: HostOperator) -> ProbeResult:
    """Test Re ⟨A x, y⟩ = Re ⟨x, Aᴴ y⟩ on seeded random vectors.

    Raises:
        ValueError: `rmatvec` is missing, fails, or is not the adjoint of `matvec`; or `matvec`
            fails. A result of the wrong size, or with NaN or inf, is a failure.
    """
    rng, (row_count, column_count) = np.random.default_rng(0), operator.shape

    def draw_vectors(size: int, is_complex: bool) -> np.ndarray:
        real, imaginary = rng.standard_normal((2, PROBE_COUNT, size))
        if is_complex:
            return (real + 1j * imaginary).astype(complex_of(default_float()))
        return real.astype(default_float())

    x = draw_vectors(column_count, False)
    ax = _apply_method(operator, "matvec", x, row_count)
    is_declared_complex = np.dtype(getattr(operator, "dtype", None)).kind == "c"
    has_complex_range = is_declared_complex or _has_imaginary_part(ax)
    y = draw_vectors(row_count, has_complex_range)
    ahy = _apply_method(operator, "rmatvec", y, column_count)
    has_complex_domain = has_complex_range and _has_imaginary_part(ahy)
    if has_complex_domain:
        x = draw_vectors(column_count, True)
        ax = _apply_method(operator, "matvec", x, row_count)

    # For independent vectors, this ratio estimates ‖rmatvec − Aᴴ‖ / ‖A‖ in the Frobenius norm.
    mismatch = np.linalg.norm((ax.conj() @ y.T - x.conj() @ ahy.T).real)
    scale = max(
        np.linalg.norm(ax) * np.linalg.norm(y) / row_count**0.5,
        np.linalg.norm(ahy) * np.linalg.norm(x) / column_count**0.5,
    )
    if mismatch > TOLERANCE * scale:
        raise ValueError(
            f"`rmatvec` of {type(operator).__name__} is not the adjoint of `matvec`: ⟨A x, y⟩ and "
            f"⟨x, Aᴴ y⟩ differ by {mismatch / scale:.1e} (relative; the limit is {TOLERANCE:.1e}). "
            "`matvec` must be linear, and `rmatvec` must be its conjugate transpose."
        )
    return ProbeResult(has_complex_range, has_complex_domain)


def _apply_method(operator: HostOperator, name: str, vectors: np.ndarray, size: int) -> np.ndarray:
    """Apply `matvec` or `rmatvec` to each row of `vectors`. The result is in double precision."""
    label = f"`{name}` of {type(operator).__name__}"
    try:
        with jax.ensure_compile_time_eval():  # The operator may call JAX, inside a user's `jit`.
            method = getattr(operator, name)
            results = np.stack([np.array(method(row.copy())).reshape(size) for row in vectors])
    except Exception as error:
        raise ValueError(
            f"{label} is missing or failed on a {vectors.dtype} vector of length "
            f"{vectors.shape[1]} ({error!r}). Define `matvec` as A x and `rmatvec` as Aᴴ y."
        ) from error
    if not np.isfinite(results).all():
        raise ValueError(f"{label} returned NaN or inf for a finite vector.")
    return results.astype(np.result_type(results, np.float64))


def _has_imaginary_part(values: np.ndarray) -> bool:
    """Whether it exceeds roundoff, such as an FFT convolution of real arrays leaves."""
    return bool(np.linalg.norm(values.imag) > 100 * TOLERANCE**2 * np.linalg.norm(values))
