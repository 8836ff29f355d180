"""A test for users' own forward maps."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from ..inputs import as_number, default_float
from .base import AbstractOperator


def check(
    forward: Callable[[Array], Array], at: Any = None, *, key: PRNGKeyArray | None = None
) -> dict[str, float]:
    """Test a forward map along random directions, and raise `ValueError` if it is wrong.

    An operator is tested for linearity, for ⟨A u, y⟩ = ⟨u, Aᵀ y⟩ and for its gradient. Any other
    function is tested for its gradient alone, against central differences.

    Args:
        forward: An operator, or a JAX function of one array.
        at: Where to test the gradient; it also sets the precision. A function needs it.
        key: The source of the directions.

    Returns:
        The relative error of each test, under "linearity", "adjoint" and "gradient".
    """
    keys = jax.random.split(jax.random.key(0) if key is None else key, 3)
    if at is not None:
        u = as_number(at, "at")
    elif isinstance(forward, AbstractOperator):
        u = jax.random.normal(keys[0], forward.input_shape, default_float())
    else:
        raise ValueError("Give `at`, a typical value of u: a function does not know its shape.")
    v = jax.random.normal(keys[1], u.shape, u.dtype) * (_norm(u) / u.size**0.5 or 1)
    image, pull_back = jax.vjp(forward, u)
    y = jax.random.normal(keys[2], image.shape, image.dtype)
    rounding = float(jnp.finfo(u.dtype).eps)

    def mismatch(change: Array, pulled: Array) -> float:
        """Between ⟨change, y⟩ and ⟨v, pulled⟩, beside the size that such random products have."""
        size = _norm(change) + _norm(v * pulled)
        return abs(float(jnp.sum(change * y).real - jnp.sum(v * pulled).real)) / (size or 1)

    errors = {}
    if isinstance(forward, AbstractOperator):
        combined = 0.7 * image - 1.9 * forward(v)
        errors["linearity"] = _norm(forward(0.7 * u - 1.9 * v) - combined) / (_norm(combined) or 1)
        errors["adjoint"] = mismatch(forward(v), forward.adjoint(y.conj()).conj())
    # The best step depends on the function, so several are tried.
    steps = [rounding ** (1 / 3) * 10.0**k for k in range(-2, 2)]
    differences = [(forward(u + h * v) - forward(u - h * v)) / (2 * h) for h in steps]
    errors["gradient"] = float(
        jnp.nanmin(jnp.array([mismatch(d, *pull_back(y)) for d in differences]))
    )

    for name, error in errors.items():
        if not error <= (10 if name == "gradient" else 1) * rounding**0.5:
            raise ValueError(f"`forward` fails the {name} test by {error:.1e}. {_ADVICE[name]}")
    return errors


_ADVICE = {
    "linearity": "Pass a nonlinear or affine function to the likelihood as it is, without Linear.",
    "adjoint": "The adjoint must be the transpose for the plain sum of products.",
    "gradient": "Look for `stop_gradient`, a wrong custom rule, or a kink or NaN near `at`.",
}


def _norm(x: Array) -> float:
    return float(jnp.linalg.norm(x.ravel()))
