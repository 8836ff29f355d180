"""Simulated data errors that are not white Gaussian noise."""

import io

import numpy as np
from PIL import Image
from scipy import ndimage


def add_correlated_noise(
    clean: np.ndarray, std: float, width: float | tuple[float, ...], rng: np.random.Generator
) -> np.ndarray:
    """Add noise of standard deviation `std`, smoothed by a Gaussian of `width` pixels."""
    noise = ndimage.gaussian_filter(rng.normal(size=clean.shape), width, mode="wrap")
    return clean + std * noise / noise.std()


def add_resampled_noise(
    clean: np.ndarray, std: float, zoom: float, order: int, rng: np.random.Generator
) -> np.ndarray:
    """Add white noise that was rotated and enlarged by `zoom`, with splines of degree `order`."""
    angle = rng.uniform(0, np.pi / 2)
    rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    white = rng.normal(size=[2 * max(clean.shape)] * 2)
    noise = ndimage.affine_transform(
        white, rotation / zoom, output_shape=clean.shape, order=order, mode="grid-wrap"
    )
    return clean + std * noise / noise.std()


def add_demosaiced_noise(clean: np.ndarray, std: float, rng: np.random.Generator) -> np.ndarray:
    """Add the luminance of white sensor noise after bilinear demosaicing of a Bayer pattern."""
    rows, columns = np.indices(clean.shape) % 2
    white = rng.normal(size=clean.shape)
    cross = np.array([[0, 1, 0], [1, 4, 1], [0, 1, 0]]) / 4
    square = np.outer([1, 2, 1], [1, 2, 1]) / 4
    green = ndimage.convolve(white * (rows != columns), cross, mode="mirror")
    red_and_blue = np.where(rows == 0, 0.299, 0.114) * white * (rows == columns)
    noise = 0.587 * green + ndimage.convolve(red_and_blue, square, mode="mirror")
    return clean + std * noise / noise.std()


def compress_jpeg(image: np.ndarray, quality: int) -> np.ndarray:
    """Encode and decode a greyscale `image` in [0, 1] as an 8-bit JPEG."""
    buffer = io.BytesIO()
    pixels = np.round(255 * np.clip(image, 0, 1)).astype(np.uint8)
    Image.fromarray(pixels).save(buffer, "JPEG", quality=quality)
    return np.asarray(Image.open(buffer)) / 255


def quantise(values: np.ndarray, step: float) -> np.ndarray:
    """Round `values`, or their real and imaginary parts, to multiples of `step`."""
    return step * np.round(values / step)


def saturate(values: np.ndarray, fraction: float) -> np.ndarray:
    """Clip the largest `fraction` of `values`."""
    return np.minimum(values, np.quantile(values, 1 - fraction))


def simulate_camera_shake(
    size: int, relative_error: float, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return the true and the measured `size` × `size` PSF of a hand-held camera.

    The camera's velocity is a smooth random process. The measurement has errors in proportion to
    `relative_error`: in the path, in the sharpness and in each tap. Its faint taps are set to zero.
    """

    def draw_path() -> np.ndarray:
        velocity = ndimage.gaussian_filter1d(rng.normal(size=(400, 2)), 25, axis=0)
        path = np.cumsum(velocity, axis=0)
        path -= path.mean(0)
        return path / abs(path).max()

    def render_psf(path: np.ndarray, width: float) -> np.ndarray:
        offsets = np.arange(size) - size // 2
        rows, columns = np.exp(-((offsets - path.T[..., None]) ** 2) / (2 * width**2))
        return rows.T @ columns

    path = rng.uniform(0.6, 1) * (size / 2 - 2) * draw_path()
    psf = render_psf(path, 0.5)
    measured = render_psf(path + 2 * relative_error * draw_path(), 0.5 + relative_error)
    measured *= 1 + relative_error / 2 * rng.normal(size=psf.shape)
    measured[measured < relative_error / 8 * measured.max()] = 0
    return psf / psf.sum(), measured / measured.sum()
