"""Restore a blurred image, given only the file and the blur.

It estimates the noise, tunes a total-variation prior, and writes a before-and-after figure and,
beside it, the restored image at the input's size and bit depth. With no file, it restores
scikit-image's `clock`, which was taken while the camera moved.
"""

import argparse
import math
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
from image_files import ImageFile, convert_samples, read_image, write_image
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure
from scipy import fft, ndimage
from skimage import data

import mapjax as mj

CROP_SIZE = 512
"""The side of the region on which the prior is tuned, unless that is less than 4 PSF widths."""

MIN_SCALE_FACTOR = 0.25
"""The prior is tuned on the channel with the largest mean gradient. Each other channel's scale is
lower in proportion to its own mean gradient, but by no more than this factor."""

MIN_RELATIVE_STD = 1e-4
"""The lowest estimate of the noise, relative to the largest deviation from the image's median."""


class Parameters(NamedTuple):
    """The noise's standard deviation and the prior's scale. None means to estimate the value.

    Both are in units where white is 1 and the image's longer side has length 1.
    """

    std: float | None = None
    scale: float | None = None


def restore_image(
    image: ImageFile, psf: np.ndarray, parameters: Parameters
) -> tuple[ImageFile, Parameters]:
    """Return the restored image, and the parameters that were used.

    Raises:
        ValueError: If `image` has no valid pixel.
    """
    mask = image.compute_valid_mask()
    if not mask.any():
        raise ValueError("Every pixel of the image is transparent, NaN or infinite.")
    # Normalise in float64, so that the float32 solve does not depend on the file's offset or range.
    # All values are halved, so that their differences cannot overflow.
    halves = image.pixels.astype(float) / 2
    offset = np.median(halves[mask], 0)
    centred = np.where(mask[..., None], halves, offset) - offset
    amplitude = float(abs(centred).max())
    if amplitude == 0:  # Blur does not change a constant image.
        return image, parameters
    # For RGB this gives brightness and two colour differences. It is orthonormal, so the noise
    # keeps its level.
    channels = np.moveaxis(fft.dct(centred / amplitude, norm="ortho"), -1, 0).astype(np.float32)
    gradient_sums = np.array([np.nansum(compute_gradient(channel, mask)) for channel in channels])
    main_channel = channels[gradient_sums.argmax()]
    scale_factors = np.ones(len(channels))
    if gradient_sums.max() > 0:
        scale_factors = np.maximum(gradient_sums / gradient_sums.max(), MIN_SCALE_FACTOR)

    std_unit = 2 * amplitude / image.get_white_level()
    scale_unit = std_unit / max(mask.shape)
    if parameters.std is None:
        rounding_std = image.compute_quantisation_step() / 2 / amplitude / math.sqrt(12)
        estimate = float(mj.estimate_noise(main_channel, mask=mask))
        std = max(estimate, rounding_std, MIN_RELATIVE_STD)
    else:
        std = parameters.std / std_unit
    if parameters.scale is None:
        crop = select_crop(main_channel, mask, max(CROP_SIZE, 4 * max(psf.shape)))
        tuned = mj.tune(build_posterior(main_channel[crop], mask[crop], psf, std, 1))
        scale = float(tuned.prior.scale)
    else:
        scale = parameters.scale / scale_unit

    for channel, factor in zip(channels, scale_factors, strict=True):
        if np.ptp(channel) > 1e-6:  # A grey image that is stored as RGB has no colour differences.
            posterior = build_posterior(channel, mask, psf, std, factor * scale)
            channel[:] = posterior.potential.forward.crop(mj.solve(posterior).value)
    normalised = fft.idct(np.moveaxis(channels, 0, -1).astype(float), norm="ortho")
    with np.errstate(over="ignore"):  # The conversion clips an overflow of float64.
        pixels = convert_samples(2 * (offset + amplitude * normalised), image.pixels.dtype)
    return image._replace(pixels=pixels), Parameters(std * std_unit, scale * scale_unit)


def build_posterior(
    channel: np.ndarray, mask: np.ndarray, psf: np.ndarray, std: float, scale: float
) -> mj.Posterior:
    """Build the model of one channel. With unit spacing, `scale` carries over from a crop."""
    # "valid" blur assumes nothing outside the frame, so the edges cause no ringing.
    blur = mj.operators.Blur.valid(mj.Grid(channel.shape, spacing=1), psf)
    likelihood = mj.likelihoods.Gaussian(blur, channel, std, mask=None if mask.all() else mask)
    return mj.Posterior(mj.priors.TotalVariation(blur.grid, scale), likelihood)


def compute_gradient(channel: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Compute the gradient's magnitude, smoothed to suppress noise; NaN near masked pixels."""
    return ndimage.gaussian_gradient_magnitude(np.where(mask, channel, np.nan), 1.5, radius=3)


def select_crop(channel: np.ndarray, mask: np.ndarray, size: int) -> tuple[slice, slice]:
    """Select a well-covered region whose mean gradient is nearest to that of the whole image."""
    gradient = compute_gradient(channel, mask)
    is_valid = np.isfinite(gradient)
    gradient = np.nan_to_num(gradient)
    row_slices, column_slices = (
        [slice(start, start + size) for start in (*range(0, last, size // 4), last)]
        for last in (max(length - size, 0) for length in mask.shape)
    )
    crops = [(rows, columns) for rows in row_slices for columns in column_slices]
    coverages = np.array([mask[crop].mean() for crop in crops])
    means = np.array([gradient[crop].sum() / max(is_valid[crop].sum(), 1) for crop in crops])
    excess = means - gradient.sum() / max(is_valid.sum(), 1)
    # Prefer more detail to less: a flat region says nothing about the scale.
    return crops[np.lexsort([abs(excess), excess < 0, coverages < coverages.max() / 2])[0]]


def write_comparison(path: Path, before: ImageFile, after: ImageFile) -> None:
    """Write both images side by side, on one scale: 8-bit levels, or the input's own range."""
    rows, columns, channel_count = before.pixels.shape
    mask = before.compute_valid_mask()
    low, high = 0, 255 / 2  # All values are halved, so that their differences cannot overflow.
    if before.pixels.dtype != np.uint8:
        low, high = np.percentile(before.pixels[mask].astype(float) / 2, [0.1, 99.9])
    figure = Figure(figsize=(12, 0.5 + 6 * np.clip(rows / columns, 0.1, 2)), layout="constrained")
    panels = {"Before": before, "After": after}
    for axes, (title, image) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        levels = (np.clip(image.pixels.astype(float) / 2, low, high) - low) / (high - low or 1)
        colours = levels if channel_count == 3 else levels.mean(-1, keepdims=True).repeat(3, -1)
        axes.imshow(np.dstack([np.nan_to_num(colours), image.compute_valid_mask()]).astype("f4"))
        axes.set_title(title)
        axes.set_axis_off()
    figure.savefig(path, dpi=np.clip(columns / 6, 100, 400))


def parse_positive(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"must be positive and finite, but got {text}")
    return float(text)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photo", nargs="?", type=Path, help="a grey or colour image file")
    shape = parser.add_mutually_exclusive_group()
    shape.add_argument("--line", type=float, metavar="PIXELS", help="motion blur of this length")
    shape.add_argument("--disc", type=float, metavar="PIXELS", help="defocus of this radius")
    shape.add_argument("--gaussian", type=float, metavar="PIXELS", help="blur of this std")
    parser.add_argument(
        "--angle", type=float, default=0, help="of the motion, degrees anticlockwise"
    )
    parser.add_argument(
        "--std", type=parse_positive, help="the noise, where white is 1 (default: estimated)"
    )
    parser.add_argument("--scale", type=parse_positive, help="smaller is smoother (default: tuned)")
    parser.add_argument(
        "--output",
        type=Path,
        default=Path("deblurred.png"),
        help="the figure; NAME.png puts the image in NAME-restored.png or NAME-restored.tif",
    )
    return parser


def build_psf(options: argparse.Namespace) -> np.ndarray:
    if options.disc is not None:
        return mj.operators.disc_psf(options.disc)
    if options.gaussian is not None:
        return mj.operators.gaussian_psf(options.gaussian)
    length = 37 if options.line is None else options.line
    return mj.operators.line_psf(length, np.radians(options.angle % 180))


def resolve_output_paths(output: Path, suffix: str, photo: Path | None) -> tuple[Path, Path]:
    """Return the paths of the figure and of the restored image, checked before the long solve."""
    figure_path = output if output.suffix else output.with_suffix(".png")
    image_path = figure_path.with_name(f"{figure_path.stem}-restored{suffix}")
    if figure_path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise ValueError(f"--output {output} is not in a figure format. Use .png, .jpg or .pdf.")
    if not output.parent.is_dir():
        raise ValueError(f"The directory of --output {output} does not exist.")
    for path in figure_path, image_path:
        if photo and path.exists() and path.samefile(photo):
            raise ValueError(f"{path} would overwrite the input. Choose another --output.")
    return figure_path, image_path


def main() -> None:
    parser = build_parser()
    options = parser.parse_args()
    if options.photo and options.line is options.disc is options.gaussian is None:
        parser.error("say how the photograph is blurred, with --line, --disc or --gaussian")
    try:
        image = read_image(options.photo) if options.photo else ImageFile(data.clock()[..., None])
        figure_path, image_path = resolve_output_paths(options.output, image.suffix, options.photo)
        start_time = time.perf_counter()
        requested = Parameters(options.std, options.scale)
        restored, used = restore_image(image, build_psf(options), requested)
        if restored is image:
            print("The image is constant, so it is written unchanged.")
        else:
            duration = time.perf_counter() - start_time
            print(f"Restored with --std {used.std:.3g} --scale {used.scale:.3g}", end=" ")
            print(f"in {duration:.1f} s, compilation included.")
        write_image(image_path, restored)
        write_comparison(figure_path, image, restored)
    except (OSError, ValueError, mj.SolveError) as error:
        parser.exit(1, f"{parser.prog}: {error}\n")
    print(f"Wrote {figure_path} and {image_path}")


if __name__ == "__main__":
    main()
