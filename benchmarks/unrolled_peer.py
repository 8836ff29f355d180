"""Over-relaxed ADMM for periodic Besov deblurring in JAX, differentiated by backpropagation.

It has the exact Fourier solve and mapjax's wavelet transform. The steps run in compiled chunks, so
that one compilation serves every step count.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

import mapjax as mj

CHUNK_SIZE = 10
RELAXATION = 1.7


def run_admm(parameters: dict[str, Array], std: float, penalty: float, step_count: int) -> Array:
    """Return the image after `step_count` steps. `penalty` is a multiple of the ℓ¹ weight."""
    state, *constants = _initialise(parameters, std, penalty)
    for _ in range(step_count // CHUNK_SIZE):
        state = _run_chunk(state, *constants)
    return _synthesise_image(state, constants[-1])


def _build_wavelet(image: Array) -> mj.transforms.Wavelet:
    return mj.transforms.Wavelet(image.shape, boundary="periodic")


def _soft_threshold(x: Array, threshold: Array) -> Array:
    return jnp.where(abs(x) > threshold, x - threshold * jnp.sign(x), 0)


@jax.jit
def _initialise(parameters: dict[str, Array], std: float, penalty: float) -> tuple[Array, ...]:
    data, psf = parameters["data"], parameters["psf"]
    weight = std**2 / (max(data.shape) * parameters["scale"])
    step_size = 1 / (penalty * lax.stop_gradient(weight))
    kernel = jnp.zeros_like(data).at[: psf.shape[0], : psf.shape[1]].set(psf)
    gains = jnp.fft.rfft2(jnp.roll(kernel, [-(n // 2) for n in psf.shape], (0, 1)))
    multiplier = 1 / (1 + step_size * (gains * gains.conj()).real)
    offset = step_size * multiplier * gains.conj() * jnp.fft.rfft2(data)
    # The minimiser does not depend on the start, so its derivative would only add error.
    start = _build_wavelet(data).forward(lax.stop_gradient(data))
    return start, multiplier, offset, step_size * weight


@jax.jit
def _run_chunk(state: Array, multiplier: Array, offset: Array, threshold: Array) -> Array:
    wavelet = _build_wavelet(state)

    def take_step(y: Array, _: None) -> tuple[Array, None]:
        x = _soft_threshold(y, threshold)
        spectrum = jnp.fft.rfft2(wavelet.inverse(2 * x - y)) * multiplier + offset
        return y + RELAXATION * (wavelet.forward(jnp.fft.irfft2(spectrum)) - x), None

    return lax.scan(take_step, state, length=CHUNK_SIZE)[0]


@jax.jit
def _synthesise_image(state: Array, threshold: Array) -> Array:
    return _build_wavelet(state).inverse(_soft_threshold(state, threshold))
