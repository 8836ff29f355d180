"""Darcy flow, beside assembled elements, exact solutions and a published benchmark."""

import os
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.ndimage
from hypothesis import given
from hypothesis import strategies as st

import mapjax as mj
from mapjax.operators import Darcy

from ..flow import Aquifer, hats_at, known, zero_around
from ..oracles import noise, thinned

WALLS = {"top": 0, "bottom": 0}
SMALL = mj.Grid((9, 8), (2.0, 3.0), (1e6, -5.0))
PLACES = SMALL.origin + np.random.default_rng(0).random((7, 2)) * (18, 15)


def everything(grid, places):
    """Two experiments with sources, wells, a sloping side, an inflow, walls and a hole."""
    shape, active = grid.shape, np.ones(grid.shape, bool)
    active[..., 2:5, -3:-1] = False
    source, rates, inflow = (
        0.01 * noise(shape, 1),
        noise((2, 3), 2),
        noise(shape[:-2] + shape[-1:], 3),
    )
    slope = noise((2, *np.add(shape[:-1], 1)), 4)
    flux = {"top": inflow, "bottom": 0} | ({"front": 0, "back": 0} if grid.ndim == 3 else {})
    sides = {"pressure": {"left": slope, "right": 2.0}, "flux": flux}
    darcy = Darcy(grid, places, source, wells=places[:3], rates=rates, active=active, **sides)

    area, entering = np.prod(grid.spacing) / grid.spacing[-2], np.zeros(np.add(shape, 1))
    for cell in np.ndindex(inflow.shape):
        entering[..., 0, :][tuple(slice(k, k + 2) for k in cell)] += (
            area * inflow[cell] / 2**inflow.ndim
        )
    loads = entering.ravel() + rates @ hats_at(grid, places[:3])
    sides = [known(shape, (-1, 0, left), (-1, -1, 2)) for left in slope]
    return darcy, [
        Aquifer(grid, *pair[:1], source, pair[1], active) for pair in zip(sides, loads, strict=True)
    ]


@pytest.mark.parametrize(
    ("shape", "spacing", "dtype"),
    thinned(
        [
            ((21, 14), (1, 2), "f4"),
            ((2, 7, 9), (1, 3, 3), "f8"),
            ((129, 255), (1, 1), "f4"),
            ((13, 20, 17), (1, 10, 10), "f4"),
        ],
        lambda shape, *_: np.prod(shape) < 300,
    ),
)
def test_beside_assembled_elements(shape, spacing, dtype):
    grid = mj.Grid(shape, spacing, 1e6)
    places = 1e6 + np.random.default_rng(0).random((5, grid.ndim)) * grid.extent / 2
    with jax.enable_x64(dtype == "f8"):
        darcy, aquifers = everything(grid, places)
        u = np.where(darcy.active, noise(shape), np.nan).astype(dtype)
        found, expected = darcy.pressure(u), np.array([a.pressure(u) for a in aquifers])
    assert found.dtype == dtype
    np.testing.assert_allclose(
        found, expected, atol=50 * np.finfo(dtype).eps * np.nanmax(abs(expected))
    )


@pytest.mark.usefixtures("x64")
def test_derivatives_in_both_modes_and_of_second_order():
    (darcy, aquifers), u, v = everything(SMALL, PLACES), noise(SMALL.shape), noise(SMALL.shape, 1)

    def exact(u):
        return map(np.array, zip(*(a.readings(u, PLACES) for a in aquifers), strict=True))

    @jax.jit
    def derivatives(u):
        return darcy(u), jax.jacfwd(darcy)(u), *jax.jvp(jax.jacrev(darcy), (u,), (v,))

    (readings, jacobian), (_, ahead), (_, behind) = (
        exact(u),
        exact(u + 1e-5 * v),
        exact(u - 1e-5 * v),
    )
    expected = readings, jacobian, jacobian, (ahead - behind) / 2e-5
    for found, wanted in zip(derivatives(u), expected, strict=True):
        np.testing.assert_allclose(found.reshape(wanted.shape), wanted, atol=1e-8)


@pytest.mark.exhaustive
@pytest.mark.usefixtures("x64")
def test_derivatives_in_the_parameters():
    @jax.jit
    def readings(t):
        sides = {"pressure": {"left": t[2]}, "flux": {"top": t[3]}}
        darcy = Darcy(SMALL, PLACES + t[0], t[1], wells=PLACES[:1] + t[4], rates=t[5], **sides)
        return darcy(noise(SMALL.shape))

    t = np.full(6, 0.1)
    expected = np.array([readings(t + h) - readings(t - h) for h in 1e-4 * np.eye(6)]) / 2e-4
    np.testing.assert_allclose(jax.jacrev(readings)(t).T, expected, atol=1e-5)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(
    ("ndim", "sides"), thinned([(2, (5, 10)), (2, (32, 64)), (3, (8, 16))], lambda _, n: n[0] == 5)
)
def test_second_order_convergence(ndim, sides):
    """p = Π sin(π x), under u = Σ x."""

    def errors(n):
        grid = mj.Grid((n,) * ndim)
        x, nodes = grid.centres, mj.Grid((n + 1,) * ndim, 1 / n, -0.5 / n).centres
        u, p = x.sum(-1), np.sin(np.pi * x).prod(-1)
        slopes = np.pi * p[..., None] / np.tan(np.pi * x)
        darcy = Darcy(
            grid, x[(0,) * ndim][None], np.exp(u) * (ndim * np.pi**2 * p - slopes.sum(-1))
        )
        misses = (
            darcy.pressure(u) - np.sin(np.pi * nodes).prod(-1),
            darcy.velocity(u) + np.exp(u)[..., None] * slopes,
        )
        return np.array([np.sqrt(np.sum(np.square(miss)) / grid.size) for miss in misses])

    np.testing.assert_allclose(np.log2(errors(sides[0]) / errors(sides[1])), 2, atol=0.15)


CONTRASTED = mj.Grid((45, 40))
CHANNEL = Darcy(CONTRASTED, [(0.5, 0.5)], pressure={"left": 1}, flux=WALLS)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@given(
    seed=st.integers(0, 99), width=st.floats(0, 4), level=st.floats(-1, 1), shift=st.floats(-40, 40)
)
def test_a_contrast_of_a_million(dtype, seed, width, level, shift):
    field = scipy.ndimage.gaussian_filter(noise(CONTRASTED.shape, seed), width)
    u = (shift + np.log(1e6) * (field > level * field.std())).astype(dtype)
    expected = Aquifer(CONTRASTED, known(CONTRASTED.shape, (1, 0, 1), (1, -1, 0))).pressure(u)
    with jax.enable_x64(dtype == "f8"):
        np.testing.assert_allclose(
            CHANNEL.pressure(u), expected, atol=1e-4 if dtype == "f4" else 1e-10
        )


@pytest.mark.exhaustive
@pytest.mark.usefixtures("x64")
def test_a_contrast_of_a_million_from_cell_to_cell():
    grid = mj.Grid((256, 256))
    u = np.log(1e6) * (noise(grid.shape) > 0.6)
    expected = Aquifer(grid, zero_around(grid.shape), 1.0).pressure(u)
    found = Darcy(grid, [(0.5, 0.5)], 1.0).pressure(u)
    np.testing.assert_allclose(found, expected, atol=1e-10 * expected.max())


@pytest.mark.exhaustive
def test_a_batch_of_fields_with_one_that_fails():
    fields = noise((3, *CONTRASTED.shape)).astype("f4") * np.float32([1, 2, 50])[:, None, None]
    values, slopes = jax.vmap(jax.value_and_grad(lambda u: CHANNEL(u)[0]))(fields)
    aquifer = Aquifer(CONTRASTED, known(CONTRASTED.shape, (1, 0, 1), (1, -1, 0)))
    for u, value, slope in zip(fields[:2], values, slopes, strict=False):
        readings, jacobian = aquifer.readings(u, [(0.5, 0.5)])
        assert value == pytest.approx(readings[0], rel=1e-5)
        np.testing.assert_allclose(slope.ravel(), jacobian[0], atol=1e-3 * abs(jacobian).max())
    assert np.isnan(values[2])


def test_float32_says_when_it_is_not_enough():
    u = np.log(1e12) * (noise(CONTRASTED.shape) > 0.5).astype("f4")
    with pytest.raises(FloatingPointError, match="float64 is needed"):
        CHANNEL.pressure(u.astype("f4"))
    with pytest.raises(ValueError, match="`u` must be finite"):
        CHANNEL.pressure(np.where(u > 0, np.nan, 0))
    np.testing.assert_array_equal(
        CHANNEL.pressure((u > 0).astype(">i2")), CHANNEL.pressure(1.0 * (u > 0))
    )


def test_travel_times_through_layers():
    """Across them each carries the same flow. Along them each has the same gradient."""
    layers, starts = np.repeat([0.0, 2.0], 4), [(3, 0), (15, 6), (18, 24)]
    darcy = Darcy(mj.Grid((9, 8), (2, 3)), starts, pressure={"left": 101, "right": 100}, flux=WALLS)
    across = darcy.paths(np.tile(layers, (9, 1)), starts, 0.3)
    speed = 1 / (3 * np.exp(-layers).sum()) / 0.3
    np.testing.assert_allclose(
        across.travel_time, np.array([24, 18, 0]) / speed, rtol=1e-5, atol=1e-4
    )
    np.testing.assert_allclose(across.positions[:, -1], [(3, 24), (15, 24), (18, 24)], atol=1e-4)
    assert across.escaped.all()
    along = darcy.paths(np.repeat(np.r_[layers, 2][:, None], 8, 1), starts, 0.3)
    np.testing.assert_allclose(
        along.travel_time[:2], 0.3 * 24 * np.array([24, 18 / np.e**2]), rtol=1e-5
    )


@pytest.mark.exhaustive
@pytest.mark.usefixtures("x64")
def test_the_way_to_a_well_and_its_derivative():
    """A well that pumps Q empties a disc of radius r in the time π r² porosity / Q."""
    grid, angles = mj.Grid((100, 100)), np.arange(7.0)
    starts = 0.5 + 0.15 * np.stack([np.cos(angles), np.sin(angles)], -1)
    darcy = Darcy(grid, starts, wells=[(0.5, 0.5)], rates=[-2.0])
    paths = darcy.paths(np.zeros(grid.shape), starts, 0.2)
    np.testing.assert_allclose(paths.travel_time, np.pi * 0.15**2 * 0.2 / 2, rtol=0.02)
    assert not paths.escaped.any()

    def time(u):
        return darcy.paths(u, starts, 0.2).travel_time.sum()

    u, v = (scipy.ndimage.gaussian_filter(noise(grid.shape, seed), 8) * 20 for seed in (0, 1))
    expected = float(time(u + 1e-6 * v) - time(u - 1e-6 * v)) / 2e-6
    assert np.vdot(jax.grad(time)(u), v) == pytest.approx(expected, rel=1e-4)
    assert np.isinf(Darcy(grid, starts).paths(u, starts).travel_time).all()


SPLIT = np.arange(8) != np.full((9, 1), 4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"locations": [(0, 0)]}, "`locations` must lie in the domain"),
        ({"wells": [(1e6, 30)], "rates": [1]}, "`wells` must lie in the domain"),
        ({"wells": PLACES}, "together"),
        ({"locations": [(1e6 + 1, 8.5)], "active": SPLIT}, "must lie in `active` cells"),
        ({"flux": dict.fromkeys(["left", "right", *WALLS], 0)}, "not unique"),
        ({"flux": {"right": 1, **WALLS}, "active": SPLIT}, r"27 `active` cells, such as \(0, 5\)"),
        ({"flux": {"front": 0}}, "must be one of"),
        ({"flux": WALLS, "pressure": {"top": 1}}, "have both"),
        ({"pressure": {"left": np.ones(9)}}, r"has shape \(9,\).*\(10,\)"),
        ({"source": np.ones((2, 9, 8)), "wells": PLACES, "rates": np.ones((3, 7))}, r"\(2, 7\)"),
        ({"source": np.nan}, "`source` must be finite"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(ValueError, match=message):
        Darcy(SMALL, **{"locations": PLACES} | options)


def test_a_location_that_is_moved_outside_is_caught():
    darcy = eqx.tree_at(lambda d: d.offsets, Darcy(SMALL, PLACES), jnp.full((7, 2), -1.0))
    likelihood = mj.likelihoods.Gaussian(darcy, np.zeros(7), 1.0)
    with pytest.raises(ValueError, match="must lie in the domain"):
        mj.minimisers(mj.Posterior(mj.priors.Gaussian(np.ones(SMALL.shape)), likelihood))


@pytest.mark.skipif("MAPJAX_DATA" not in os.environ, reason="MAPJAX_DATA is not set")
@pytest.mark.usefixtures("x64")
def test_the_benchmark_of_aristoff_and_bangerth():
    def read(name):
        return np.loadtxt(Path(os.environ["MAPJAX_DATA"], "aristoff_bangerth", f"{name}.txt"))

    places = np.array(list(np.ndindex(13, 13)))[:, ::-1] / 14 + 1 / 14
    forward = Darcy(mj.Grid((32, 32)), places, 10.0) @ mj.operators.Upsample(mj.Grid((8, 8)), 4)
    for k in range(10):
        found = forward(np.log(read(f"input.{k}")).reshape(8, 8))
        np.testing.assert_allclose(found, read(f"output.{k}.z"), rtol=1e-9, atol=1e-12)
    prior = mj.priors.Gaussian(np.full((8, 8), 4.0))
    solution = mj.solve(
        mj.Posterior(prior, mj.likelihoods.Gaussian(forward, read("z_hat"), 0.05)), tol=1e-6
    )
    assert solution.objective == pytest.approx(4.8152747894, abs=1e-9)
