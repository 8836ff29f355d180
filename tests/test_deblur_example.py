"""`examples/deblur.py` on users' files. Pillow and tifffile write and read them independently."""

import importlib
import re
import sys
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageCms, ImageOps
from scipy import ndimage
from skimage import data, transform

from .oracles import noise

exhaustive = pytest.mark.exhaustive
COLOUR = transform.resize(data.astronaut()[:320, 100:340] / 255, (64, 48), anti_aliasing=True)
GREY = COLOUR.mean(-1)
PIXELS = np.uint8(255 * COLOUR)


def import_example(name):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).parents[1] / "examples")
        return importlib.import_module(name)


deblur, image_files = import_example("deblur"), import_example("image_files")


@pytest.fixture
def run_deblur(tmp_path, monkeypatch):
    """Return a function that runs the script in a temporary working directory."""
    monkeypatch.chdir(tmp_path)

    def run_script(*arguments):
        monkeypatch.setattr(sys, "argv", ["deblur.py", *map(str, arguments)])
        deblur.main()

    return run_script


def degrade_image(truth, std=0.005):
    return ndimage.gaussian_filter(truth, 1.2, axes=(0, 1)) + std * noise(truth.shape)


def compute_psnr_gain(restored, observed, truth):
    before, after = (np.nanmean((image - truth) ** 2) for image in (observed, restored))
    return 10 * np.log10(before / after)


def read_pixels(path):
    if path.endswith(".tif"):
        return tifffile.imread(path)
    with Image.open(path) as image:
        return np.array(image)


@pytest.mark.parametrize(
    ("suffix", "dtype", "offset", "gain"),
    [
        (".png", "u2", 100, 3900),
        (".tif", "f4", -3e-24, 1e-25),
        (".tif", ">i4", 2**31 - 6000, 5000),
        pytest.param(".tif", "i4", -(2**31) + 1e8, 4e9, marks=exhaustive),
        pytest.param(".tif", "i2", -1000, 2000, marks=exhaustive),
        pytest.param(".tif", "f2", 0, 1, marks=exhaustive),
        pytest.param(".tif", "f4", 0, 1e38, marks=exhaustive),
        pytest.param(".tif", "f8", 1e9, 1e-2, marks=exhaustive),
        pytest.param(".tif", "f8", -8e307, 1.7e308, marks=exhaustive),
        pytest.param(".tif", "f8", 0, 1e-300, marks=exhaustive),
    ],
)
def test_any_sample_range_is_improved(suffix, dtype, offset, gain, run_deblur):
    observed = degrade_image(GREY)
    pixels = (offset + gain * observed).astype(dtype)
    if suffix == ".png":
        Image.fromarray(pixels).save("input.png")
    else:
        tifffile.imwrite("input.tif", pixels)
    run_deblur(f"input{suffix}", "--gaussian", 1.2)
    restored = read_pixels(f"deblurred-restored{suffix}")
    assert (restored.shape, restored.dtype) == (GREY.shape, pixels.dtype.newbyteorder("="))
    assert compute_psnr_gain((restored.astype(float) - offset) / gain, observed, GREY) > 3
    figure = read_pixels("deblurred.png")
    assert figure.shape[1] >= 1200
    assert np.ptp(np.percentile(figure[300:600, 100:500, 0], [5, 95])) > 100


@pytest.mark.parametrize(
    "quality", [75, *(pytest.param(quality, marks=exhaustive) for quality in (50, 95))]
)
def test_jpeg_is_improved(quality, run_deblur):
    pixels = np.uint8(np.clip(np.round(255 * degrade_image(COLOUR, 0.01)), 0, 255))
    Image.fromarray(pixels).save("input.jpg", quality=quality)
    run_deblur("input.jpg", "--gaussian", 1.2, "--output", "figure.png")
    restored, observed = read_pixels("figure-restored.png"), read_pixels("input.jpg")
    assert (restored.shape, restored.dtype) == (COLOUR.shape, np.uint8)
    assert compute_psnr_gain(restored / 255, observed / 255, COLOUR) > 1


@exhaustive
def test_invalid_pixels_are_masked_and_interpolated(run_deblur):
    observed = np.float32(degrade_image(GREY))
    observed[noise(GREY.shape, 1) > 2] = np.nan
    pixels = observed.copy()
    pixels[10, 10], pixels[20, 20] = np.inf, np.finfo("f4").min
    tifffile.imwrite("input.tif", pixels)
    run_deblur("input.tif", "--gaussian", 1.2)
    restored = read_pixels("deblurred-restored.tif")
    assert np.isfinite(restored).all()
    assert compute_psnr_gain(restored, observed, GREY) > 3


@exhaustive
def test_16_bit_colour_with_alpha(run_deblur):
    observed = np.clip(degrade_image(COLOUR), 0, 1)
    pixels = np.uint16(65535 * np.dstack([observed, 0.5 + GREY / 2]))
    pixels[:8, :8] = 65535, 0, 65535, 0
    tifffile.imwrite("input.tif", pixels, photometric="rgb", extrasamples=["unassalpha"])
    run_deblur("input.tif", "--gaussian", 1.2)
    restored = read_pixels("deblurred-restored.tif")
    np.testing.assert_array_equal(restored[..., 3], pixels[..., 3], strict=True)
    is_visible = pixels[..., 3] > 0
    images = (image[is_visible] for image in (restored[..., :3] / 65535, observed, COLOUR))
    assert compute_psnr_gain(*images) > 3


def test_printed_parameters_reproduce_result(run_deblur, capsys):
    Image.fromarray(np.uint16(3900 * degrade_image(GREY) + 100)).save("input.png")
    run_deblur("input.png", "--gaussian", 1.2)
    std, scale = re.search(r"--std (\S+) --scale (\S+)", capsys.readouterr().out).groups()
    assert 0.7 < float(std) / (0.005 * 3900 / 65535) < 1.5
    results = [read_pixels("deblurred-restored.png").astype(float)]
    for factor in (1, 0.03):
        run_deblur("input.png", "--gaussian", 1.2, "--std", std, "--scale", factor * float(scale))
        results.append(read_pixels("deblurred-restored.png").astype(float))
    tuned, repeated, smoother = results
    assert np.std(repeated - tuned) < 2
    assert abs(np.diff(smoother)).mean() < 0.9 * abs(np.diff(tuned)).mean()


@exhaustive
def test_clock_becomes_round_without_ringing(run_deblur):
    def compute_aspect_ratio(pixels):
        rows, columns = np.nonzero(pixels[60:240, 100:320] > 0.7 * 255)
        return np.std(columns) / np.std(rows)

    run_deblur()
    restored = read_pixels("deblurred-restored.png")
    assert abs(compute_aspect_ratio(data.clock()) - 1) > 0.05
    assert abs(compute_aspect_ratio(restored) - 1) < 0.05
    assert np.std(np.diff(restored[:60] / 255, axis=1)) < 2e-3


def test_constant_image_is_unchanged(run_deblur):
    pixels = np.full((9, 7), -3.5, "f4")
    tifffile.imwrite("input.tif", pixels)
    run_deblur("input.tif", "--disc", 2)
    np.testing.assert_array_equal(read_pixels("deblurred-restored.tif"), pixels, strict=True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("input.png", "--line, --disc or --gaussian"),
        ("input.png --disc 2 --output input.png", "overwrite"),
        ("input.png --disc 2 --output input", "overwrite"),
        ("input.png --disc 2 --output link.pdf", "overwrite"),
        ("input.png --disc 2 --output absent/figure.png", "does not exist"),
        ("input.png --disc 2 --output figure.doc", "figure format"),
        ("input.png --disc 2 --std 0", "positive"),
        ("absent.png --disc 2", "No such file"),
        ("pages.tif --disc 2", "several pages"),
        ("nan.tif --disc 2", "NaN"),
        ("truncated.jpg --disc 2", "Cannot read"),
        ("text.png --disc 2", "Cannot read"),
    ],
)
def test_invalid_request_names_cause(arguments, message, run_deblur, capsys):
    Image.fromarray(PIXELS).save("input.png")
    Image.fromarray(PIXELS).save("truncated.jpg", quality=95)
    Path("truncated.jpg").write_bytes(Path("truncated.jpg").read_bytes()[:1200])
    Path("text.png").write_text("not an image")
    Path("link-restored.png").hardlink_to("input.png")
    tifffile.imwrite("pages.tif", np.stack([GREY] * 5))
    tifffile.imwrite("nan.tif", GREY * np.nan)
    with pytest.raises(SystemExit):
        run_deblur(*arguments.split())
    assert message in capsys.readouterr().err
    np.testing.assert_array_equal(read_pixels("input.png"), PIXELS)


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif"])
def test_exif_orientation_is_applied(suffix, tmp_path):
    path, exif = tmp_path / f"input{suffix}", Image.Exif()
    for orientation in range(1, 9):
        exif[0x0112] = orientation
        source = Image.fromarray(PIXELS[..., 0])
        source.save(path, exif=exif, quality=100 if suffix == ".jpg" else None)
        source.info["exif"] = exif.tobytes()
        expected = np.array(ImageOps.exif_transpose(source), int)
        np.testing.assert_allclose(image_files.read_image(path).pixels[..., 0], expected, atol=2)


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [("P", ".gif"), ("P", ".png"), ("LA", ".png"), ("RGBA", ".png"), ("CMYK", ".tif")],
)
def test_colour_modes_survive_round_trip(mode, suffix, tmp_path):
    source = Image.fromarray(np.dstack([PIXELS, PIXELS[..., 0]]) if "A" in mode else PIXELS)
    source = source.convert(mode)
    source.save(tmp_path / f"input{suffix}")
    image = image_files.read_image(tmp_path / f"input{suffix}")
    image_files.write_image(tmp_path / f"output{image.suffix}", image)
    with Image.open(tmp_path / f"output{image.suffix}") as written:
        np.testing.assert_array_equal(written.convert("RGBA"), source.convert("RGBA"))


def test_16_bit_rgb_png_keeps_depth(tmp_path):
    path, pixels = tmp_path / "deep.png", np.uint16(65535 * COLOUR)
    image_files.write_image(path, image_files.ImageFile(pixels))
    np.testing.assert_array_equal(read_pixels(str(path)), pixels >> 8)  # Pillow keeps 8 bits.
    np.testing.assert_array_equal(image_files.read_image(path).pixels, pixels, strict=True)


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif"])
def test_icc_profile_is_preserved(suffix, tmp_path):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    Image.fromarray(PIXELS).save(tmp_path / f"input{suffix}", icc_profile=profile)
    image = image_files.read_image(tmp_path / f"input{suffix}")
    image_files.write_image(tmp_path / f"output{image.suffix}", image)
    with Image.open(tmp_path / f"output{image.suffix}") as written:
        assert written.info["icc_profile"] == profile


def test_thumbnail_is_not_a_second_page(tmp_path):
    with tifffile.TiffWriter(tmp_path / "scan.tif") as writer:
        writer.write(PIXELS)
        writer.write(PIXELS[::8, ::8], subfiletype=1)
    np.testing.assert_array_equal(image_files.read_image(tmp_path / "scan.tif").pixels, PIXELS)


@pytest.mark.parametrize("dtype", ["u1", "u2", "i2", "i4", "u4"])
def test_overshoot_saturates(dtype):
    limits = np.iinfo(dtype)
    values = np.array([limits.min - 9, 2.6, limits.max + 9])
    assert list(image_files.convert_samples(values, np.dtype(dtype))) == [limits.min, 3, limits.max]


def test_tuning_crop_avoids_flat_and_masked_regions():
    channel, mask = np.zeros((300, 400)), np.ones((300, 400), bool)
    channel[200:, 300:], channel[:100, :100] = noise((100, 100)), noise((100, 100))
    mask[:100, :100] = False
    crop = deblur.select_crop(channel, mask, 64)
    assert channel[crop].shape == (64, 64)
    assert mask[crop].all() and channel[crop].any()
