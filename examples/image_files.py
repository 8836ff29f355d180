"""Read and write image files without changing their sample type or range."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import OpenImageIO as oiio  # noqa: N813

PRESERVED_ATTRIBUTES = (
    "ICCProfile",
    "oiio:ColorSpace",
    "oiio:UnassociatedAlpha",
    "ResolutionUnit",
    "XResolution",
    "YResolution",
)


class ImageFile(NamedTuple):
    """An upright image in its file's sample type. Palettes and CMYK are expanded to RGB."""

    pixels: np.ndarray
    """Shape (rows, columns, channels), without the alpha channel."""
    alpha: np.ndarray | None = None
    """Shape (rows, columns)."""
    attributes: tuple[oiio.ParamValue, ...] = ()
    suffix: str = ".png"
    """The suffix of a lossless format that holds this sample type."""

    def get_white_level(self) -> float:
        """Return the sample value that `--std` and `--scale` take as 1."""
        return 1 if self.pixels.dtype.kind == "f" else 255 if self.pixels.itemsize == 1 else 65535

    def compute_quantisation_step(self) -> float:
        """Return the spacing of the sample type at the largest valid magnitude."""
        if self.pixels.dtype.kind != "f":
            return 1
        return float(np.spacing(abs(self.pixels[self.compute_valid_mask()]).max()))

    def compute_valid_mask(self) -> np.ndarray:
        """Return False where a pixel is transparent, NaN, infinite or the extreme no-data value."""
        mask = np.ones(self.pixels.shape[:2], bool) if self.alpha is None else self.alpha > 0
        if self.pixels.dtype.kind == "f":
            mask &= np.all(abs(self.pixels) < np.finfo(self.pixels.dtype).max, -1)
        return mask


def read_image(path: Path) -> ImageFile:
    """Read a file that holds one 2-D image, and apply its EXIF orientation.

    Raises:
        OSError: If the file is missing, truncated or in an unknown format.
        ValueError: If it holds several pages or a volume.
    """
    path.stat()  # Raises the system's own error for a missing file.
    options = oiio.ImageSpec()
    options["oiio:UnassociatedAlpha"] = 1  # Otherwise colours are multiplied by alpha.
    reader = oiio.ImageInput.open(str(path), options)
    if reader is None:
        raise OSError(f"Cannot read {path}: {oiio.geterror()}")
    try:
        spec = oiio.ImageSpec(reader.spec())
        pixels = reader.read_image(spec.format)
        if pixels is None or reader.has_error:  # A truncated JPEG returns padded pixels.
            raise OSError(f"Cannot read {path}: {reader.geterror()}")
        # A smaller second page is a thumbnail.
        if spec.depth > 1 or (reader.seek_subimage(1, 0) and reader.spec().width >= spec.width):
            raise ValueError(f"{path} has several pages or frames. Save one as a separate file.")
        is_tiff = reader.format_name() == "tiff"
    finally:
        reader.close()

    fits_png = pixels.dtype in (np.uint8, np.uint16) and not is_tiff
    pixels, alpha = apply_orientation(pixels, spec.get("Orientation", 1)), None
    if spec.alpha_channel >= 0:
        pixels, alpha = np.delete(pixels, spec.alpha_channel, -1), pixels[..., spec.alpha_channel]
    if spec.get("ICCProfile:color_space", "").startswith("CMYK"):  # The pixels are now RGB.
        spec.erase_attribute("ICCProfile")
    attributes = tuple(item for item in spec.extra_attribs if item.name in PRESERVED_ATTRIBUTES)
    return ImageFile(pixels, alpha, attributes, ".png" if fits_png else ".tif")


def write_image(path: Path, image: ImageFile) -> None:
    """Write `image` in the sample type of its pixels.

    Raises:
        OSError: If the file cannot be written.
    """
    pixels = image.pixels if image.alpha is None else np.dstack([image.pixels, image.alpha])
    buffer = oiio.ImageBuf(np.ascontiguousarray(pixels))
    spec = buffer.specmod()
    spec.alpha_channel = -1 if image.alpha is None else pixels.shape[-1] - 1
    spec["tiff:half"] = 1  # Otherwise float16 is widened.
    if image.suffix == ".tif":  # Some readers lack the default's floating-point predictor.
        spec["compression"] = "none"
    for item in image.attributes:
        spec.attribute(item.name, item.type, item.value)
    if not buffer.write(str(path)):
        raise OSError(f"Cannot write {path}: {buffer.geterror()}")


def apply_orientation(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """Transpose and flip stored pixels as the EXIF `orientation`, from 1 to 8, prescribes."""
    if orientation in (5, 6, 7, 8):
        pixels = pixels.swapaxes(0, 1)
    row_step = -1 if orientation in (3, 4, 7, 8) else 1
    column_step = -1 if orientation in (2, 3, 6, 7) else 1
    return pixels[::row_step, ::column_step]


def convert_samples(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Round float64 `values` to `dtype`, and clip them to its range."""
    limits = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)
    values = values if dtype.kind == "f" else np.rint(values)
    return np.clip(values, limits.min, limits.max).astype(dtype)
