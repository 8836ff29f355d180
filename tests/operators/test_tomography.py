import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

import mapjax as mj
from mapjax.operators import FanBeam, Radon, line_integrals, rotation_axis

from ..oracles import noise

# The value, the centre and the two half-axes of each, in a domain of 4 × 5.
ELLIPSES = [(1.0, (0.1, -0.1), (1.8, 1.4)), (-0.5, (0.6, 0.4), (0.3, 0.6))]
HALF, FULL = np.arange(60) * np.pi / 60, np.arange(120) * np.pi / 60


def grid_of(n):
    return mj.Grid((n, n + 3), (4 / n, 5 / (n + 3)))


def phantom(grid):
    fine = mj.Grid(np.multiply(grid.shape, 4), np.divide(grid.spacing, 4))
    x, y = fine.centres[..., 1] - 2.5, 2 - fine.centres[..., 0]
    image = sum(v * (np.hypot((x - c[0]) / r[0], (y - c[1]) / r[1]) < 1) for v, c, r in ELLIPSES)
    return image.reshape(grid.shape[0], 4, -1, 4).mean((1, 3))


def chords(start, direction):
    """Integrals of the ellipses along lines, whose points and directions are complex numbers."""
    total = 0
    for value, centre, (a, b) in ELLIPSES:
        p, d = (z.real / a + 1j * z.imag / b for z in (start - complex(*centre), direction))
        miss = (p * d.conj()).imag / abs(d)
        total += value * 2 * np.sqrt(np.maximum(1 - miss**2, 0)) * abs(direction) / abs(d)
    return total


def scan(kind, n, angles, detector_count=None, centre=None):
    """An off-centre projector, and the exact sinogram."""
    detector_count, centre = detector_count or n + 7, 0.55 * n if centre is None else centre
    spacing, turns = 5 / n * (1 if kind == "radon" else 1.7), np.exp(1j * angles)
    along = (np.arange(detector_count) - centre) * spacing * turns[:, None]
    geometry = grid_of(n), angles, detector_count, spacing, centre
    if kind == "radon":
        return Radon(*geometry, many_turns=True), chords(along, 1j * turns[:, None])
    source = -7j * turns[:, None]
    operator = FanBeam(*geometry, source=7, detector=4, many_turns=True)
    return operator, chords(source, along + 4j * turns[:, None] - source)


@pytest.mark.parametrize("kind", ["radon", "fan"])
def test_projections_converge_to_those_of_ellipses(kind):
    def error(n):
        operator, exact = scan(kind, n, FULL[::7])
        return np.mean(abs(operator(phantom(operator.grid)) - exact)) / np.mean(exact)

    coarse, fine = error(64), error(256)
    assert fine < min(coarse / 4, 2e-3)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("kind", ["radon", "fan"])
@given(st.integers(0, 1000), st.floats(0.31, 5), st.floats(-5, 25))
def test_the_adjoint_is_exact(kind, seed, spacing, centre):
    grid, angles = mj.Grid((2, 13, 7), (1, 0.6, 0.8)), np.r_[0, np.pi / 4, noise(4, seed) % 6]
    source = {"source": 7, "detector": 2} if kind == "fan" else {}
    build = jax.jit(lambda *a: (FanBeam if source else Radon)(grid, a[0], 9, *a[1:], **source))
    operator = build(angles, spacing * (4 if source else 1), centre)
    u, y = noise(grid.shape, seed), noise((6, 2, 9), seed + 1)
    assert np.vdot(operator(u), y) == pytest.approx(np.vdot(u, operator.adjoint(y)), abs=1e-11)


def test_a_stack_is_its_slices_and_fine_detectors_have_an_adjoint():
    u = noise((3, 20, 20)).astype("f4")
    stack, single = (Radon(mj.Grid(s, 0.5), HALF, 70, 0.13) for s in (u.shape, u.shape[1:]))
    np.testing.assert_allclose(stack(u), np.stack(list(map(single, u)), 1), atol=1e-5)
    assert mj.operators.check(single)["adjoint"] < 1e-5


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("adjoint", [False, True])
def test_derivatives_in_the_geometry(adjoint):
    grid, y = grid_of(12), noise((3, 20))
    u = noise(grid.shape)

    def product(p):
        operator = FanBeam(grid, p[:3], 20, p[3], p[4], source=p[5], detector=p[6])
        return jnp.vdot(u, operator.adjoint(y)) if adjoint else jnp.vdot(operator(u), y)

    point, product = np.array([0.1, 1.0, 2.5, 0.61, 9.2, 7, 4]), jax.jit(product)
    differences = [(product(point + h) - product(point - h)) / 2e-7 for h in 1e-7 * np.eye(7)]
    np.testing.assert_allclose(jax.grad(product)(point), differences, rtol=1e-5)


@pytest.mark.parametrize(
    ("kind", "angles"),
    [
        ("radon", FULL[::-1]),
        ("radon", np.arange(120) * 2.4 % np.pi),
        ("fan", FULL),
        ("fan", np.linspace(1, 5, 120)),
    ],
    ids=["full", "scattered", "fan", "short"],
)
def test_filtered_back_projection(kind, angles):
    operator, exact = scan(kind, 96, angles)
    truth = phantom(operator.grid)
    error = (operator.fbp(exact) - truth)[truth > 0]
    assert np.median(abs(error)) < 5e-3


VIEW_COUNT = 241
UNIFORM_TURN = np.arange(VIEW_COUNT) * 2 * np.pi / VIEW_COUNT
OFFSET_SCANS = {
    "odd view count": UNIFORM_TURN,
    "random angles": np.random.default_rng(0).uniform(-np.pi, np.pi, VIEW_COUNT),
    "1.4 turns": 1 - 1.4 * UNIFORM_TURN,
    "repeated views": np.arange(VIEW_COUNT) * 2 * np.pi / 120,
    "0.95 turns": 0.95 * UNIFORM_TURN,
}


def compute_fbp_error(kind, angles, detector_count, centre):
    """Return the largest error of `fbp` within 2.2 of the axis, except near the phantom's edges."""
    operator, sinogram = scan(kind, 96, angles, detector_count, centre)
    truth = phantom(operator.grid)
    is_flat = ndimage.maximum_filter(truth, 7) == ndimage.minimum_filter(truth, 7)
    is_visible = np.linalg.norm(operator.grid.centres - (2, 2.5), axis=-1) < 2.2
    return abs(np.asarray(operator.fbp(sinogram)) - truth)[is_flat & is_visible].max()


@pytest.mark.parametrize("kind", ["radon", "fan"])
@pytest.mark.parametrize("name", OFFSET_SCANS)
def test_fbp_with_offset_axis(kind, name):
    # The phantom's radius is 37 detectors, so every view is truncated on one side.
    angles = OFFSET_SCANS[name]
    tolerance = 0.1 if name == "0.95 turns" else 0.05  # That scan misses 5% of the outer lines.
    if name == "random angles":  # They cause streaks with a wide, centred detector too.
        tolerance += compute_fbp_error(kind, angles, 112, 55.5)
    for centre in (-0.5, 0, 0.3, 1.25, 9.6, 40.5, 52.8, 55):
        assert compute_fbp_error(kind, angles, 56, centre) < tolerance, centre


@pytest.mark.parametrize("kind", ["radon", "fan"])
@given(st.floats(-0.5, 12), st.booleans(), st.floats(-7, 7), st.integers(0, 1000))
def test_fbp_with_any_offset_and_view_order(kind, distance, is_right, start, seed):
    angles = np.random.default_rng(seed).permutation(start + UNIFORM_TURN)
    assert compute_fbp_error(kind, angles, 56, 55 - distance if is_right else distance) < 0.04


@pytest.mark.parametrize("kind", ["radon", pytest.param("fan", marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("turn_count", [0.3, 0.5, 0.65, 0.8, 1])
def test_fbp_of_untruncated_views_does_not_depend_on_detector_margin(kind, turn_count):
    angles = turn_count * UNIFORM_TURN
    symmetric, symmetric_sinogram = scan(kind, 48, angles, 67, 33)
    offset, offset_sinogram = scan(kind, 48, angles, 56, 22)
    difference = offset.fbp(offset_sinogram) - symmetric.fbp(symmetric_sinogram)
    assert abs(difference).max() < 1e-4


@pytest.mark.parametrize("kind", [pytest.param("radon", marks=pytest.mark.exhaustive), "fan"])
def test_fbp_averages_repeated_turns(kind):
    sinograms = noise((4, 120, 20))
    single_turn = scan(kind, 32, FULL, 20, 3.3)[0]
    four_turns = scan(kind, 32, np.arange(480) * np.pi / 60, 20, 3.3)[0]
    expected = single_turn.fbp(sinograms.mean(0))
    np.testing.assert_allclose(four_turns.fbp(sinograms.reshape(480, 20)), expected, atol=2e-3)


@pytest.mark.exhaustive
@pytest.mark.usefixtures("x64")
def test_fbp_of_stack_with_traced_centre():
    sinogram, geometry = noise((120, 11, 12)), {"source": 9, "detector": 2}

    def reconstruct(shape, sinogram, centre):
        return FanBeam(mj.Grid(shape, 0.2), FULL, 12, centre=centre, **geometry).fbp(sinogram)

    stack = jax.jit(reconstruct, static_argnums=0)((11, 16, 16), sinogram, 2.3)
    for index in (0, 10):
        expected = reconstruct((16, 16), sinogram[:, index], 2.3)
        np.testing.assert_allclose(stack[index], expected, atol=1e-10)


def test_rotation_axis_memory_is_linear_in_view_count():
    angles = np.random.default_rng(0).uniform(0, 2 * np.pi, 5000)
    sinogram = scan("radon", 40, angles)[1]
    tracemalloc.start()
    try:
        centre = rotation_axis(sinogram, angles)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert centre == pytest.approx(22, abs=0.1)
    assert peak_bytes < 5 * sinogram.nbytes


def test_rotation_axis_with_repeated_views():
    angles = np.concatenate([HALF + 2 * np.pi * turn for turn in range(8)])
    sinogram = scan("radon", 200, angles)[1] + 0.01 * noise((480, 207))
    assert rotation_axis(sinogram, angles, many_turns=True) == pytest.approx(110, abs=0.3)


@pytest.mark.parametrize("detectors", [slice(None), slice(40, -40)], ids=["whole", "cut"])
def test_the_axis_is_found(detectors):
    sinogram = (scan("radon", 200, HALF)[1] + 0.01 * noise((60, 207)))[:, detectors]
    assert rotation_axis(sinogram, HALF) == pytest.approx(110 - (detectors.start or 0), abs=0.3)


def test_flat_and_dark_fields():
    counts, flats = np.array([[110, 60, 9]], "u2"), np.array([[100, 200, 50], [120, 220, 50]], "u2")
    np.testing.assert_allclose(line_integrals(counts, flats, 10), [[0, np.log(4), np.nan]], 1e-6)


@pytest.mark.parametrize(
    ("message", "build"),
    {
        "degrees": lambda grid: Radon(grid, np.arange(180), 8),
        "same units": lambda grid: Radon(grid, HALF, 8, 1e-4),
        "positive": lambda grid: Radon(grid, HALF, 8, 0),
        "2 axes": lambda _: Radon(mj.Grid(8), HALF, 8),
        "clear the grid": lambda grid: FanBeam(grid, HALF, 8, source=0.6, detector=1),
        r"\(8, 60\).*\(60, 8\)": lambda grid: Radon(grid, HALF, 8).fbp(np.ones((8, 60))),
        "whole image": lambda grid: Radon(grid, HALF, 8).fbp(np.full((60, 8), np.nan)),
        "opposite": lambda _: rotation_axis(np.ones((30, 8)), HALF[:30]),
        "one view": lambda _: line_integrals(np.ones((5, 8)), np.ones(5)),
    }.items(),
)
def test_bad_geometry(message, build):
    with pytest.raises(ValueError, match=message):
        build(mj.Grid((8, 8)))


def test_many_turns():
    grid, u = mj.Grid((8, 8)), noise((8, 8))
    turned = Radon(grid, [0.3, 0.3 + 4 * np.pi], 8, many_turns=True)(u)
    np.testing.assert_allclose(turned[0], turned[1], atol=1e-5)
