"""What suits the device. A CPU wants work that fits its cache; an accelerator, few large steps."""

import jax


def is_accelerated() -> bool:
    """Whether JAX computes on a GPU or TPU by default. No result may depend on this."""
    return jax.default_backend() != "cpu"
