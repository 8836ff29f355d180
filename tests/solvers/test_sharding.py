"""Solves on a mesh: a batch, and one reconstruction by views, coils or slices."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mapjax as mj
from tests.meshes import exhaustive, footprint, mesh, most_gathered, place, shapes, share

rng = np.random.default_rng(0)


def disc(grid):
    middle = np.array(grid.extent) / 2
    return 1.0 * (np.linalg.norm(grid.centres - middle, axis=-1) < 0.25)


def noisy(clean, std=0.05):
    return np.asarray(clean) + std * rng.normal(size=clean.shape).astype(np.float32)


def assert_close(found, expected, tolerance):
    found, expected = np.asarray(found), np.asarray(expected)
    assert np.linalg.norm(found - expected) <= tolerance * np.linalg.norm(expected)


def ambient(devices, wanted=True):
    return jax.set_mesh(devices) if wanted else contextlib.nullcontext()


# A batch, whose members are large enough to take turns on one CPU.

PLANE = mj.Grid((32, 40))
BLUR = mj.operators.Blur(PLANE, mj.operators.disc_psf(2), "periodic")
PHOTOS = np.stack([noisy(BLUR(k * disc(PLANE)), 0.05) for k in range(1, 13)])


def restored(photo, scale=0.02):
    prior = mj.priors.Besov(PLANE, 1.0, scale, wavelet="haar", boundary="periodic")
    return mj.solve(mj.Posterior(prior, mj.likelihoods.Gaussian(BLUR, photo, 0.05)))


@functools.cache
def restored_alone():
    return np.stack([restored(photo).value for photo in PHOTOS])


def with_a_gap():
    photos = PHOTOS.copy()
    photos[5, 0, 0] = np.nan
    return photos


def assert_only_the_gap_failed(solutions):
    assert share(solutions.value) == 1 / 4
    values, sound = np.asarray(solutions.value), np.arange(12) != 5
    np.testing.assert_array_equal(solutions.status, np.where(sound, 0, mj.Status.INVALID))
    assert np.isnan(values[5]).all()
    assert_close(values[sound], restored_alone()[sound], 1e-4)


@pytest.mark.parametrize("kind", ["Auto", exhaustive("Explicit")])
def test_each_device_solves_its_own_members(kind):
    photos = place(with_a_gap(), mesh(kind), "x")
    program = jax.jit(jax.vmap(restored)).lower(photos).compile()
    assert_only_the_gap_failed(program(photos))
    assert most_gathered(program) == 0
    assert (3, 32, 40) in shapes(program) and (12, 32, 40) not in shapes(program)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("kind", "is_set"), [("Explicit", False), ("Explicit", True), ("Auto", False)]
)
def test_a_batch_outside_jit(kind, is_set):
    with ambient(mesh(kind), is_set):
        solutions = jax.vmap(restored)(place(with_a_gap(), mesh(kind), "x"))
    assert_only_the_gap_failed(solutions)


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_a_batch_under_shard_map(kind):
    specs = {"in_specs": jax.P("x"), "out_specs": jax.P("x")}
    each = jax.shard_map(jax.vmap(restored), mesh=mesh(kind), check_vma=False, **specs)
    assert_only_the_gap_failed(jax.jit(each)(place(with_a_gap(), mesh(kind), "x")))


@pytest.mark.parametrize(
    ("kind", "jit"),
    [("Explicit", True), exhaustive("Auto", True), exhaustive("Explicit", False)],
)
def test_gradients_through_a_batch_with_a_failed_member(kind, jit):
    """Without blur the estimate is a soft threshold, whose derivative is known."""
    data = rng.normal(size=(8, 1100)).astype(np.float32)
    data[3, 0] = np.nan

    def loss(rate, data):
        def one(y):
            noise = mj.likelihoods.Gaussian(mj.operators.Identity(mj.Grid((1100,))), y, 1.0)
            solution = mj.solve(mj.Posterior(mj.priors.Laplace(rate * jnp.ones(1100)), noise))
            return jnp.sum(jnp.where(solution.converged, solution.value, 0) ** 2) / 2

        return jnp.sum(jax.vmap(one)(data))

    with jax.set_mesh(mesh(kind)):
        slopes, inputs = jax.grad(loss, (0, 1)), (0.7, place(data, mesh(kind), "x"))
        if jit:
            slopes = jax.jit(slopes).lower(*inputs).compile()
            assert most_gathered(slopes) == 0
        by_rate, by_data = slopes(*inputs)
    expected = np.sign(data) * np.maximum(abs(data) - 0.7, 0)
    expected[3] = 0
    assert share(by_data) == 1 / 4
    assert_close(by_data, expected, 1e-4)
    assert_close(by_rate, -abs(expected).sum(), 1e-4)


@pytest.mark.parametrize(
    ("kind", "is_set"),
    [("Explicit", True), exhaustive("Explicit", False), exhaustive("Auto", True)],
)
def test_a_function_that_closes_over_its_member(kind, is_set):
    def estimate(y):
        prior = mj.priors.Gaussian(np.ones(5))
        return mj.solve(mj.Posterior(prior, lambda u: jnp.sum((u - y) ** 2) / 2), tol=1e-4).value

    data = rng.normal(size=(8, 5)).astype(np.float32)
    with ambient(mesh(kind), is_set):
        values = jax.jit(jax.vmap(estimate))(place(data, mesh(kind), "x"))
    assert share(values) == 1 / 4
    assert_close(values, data / 2, 1e-3)


# One reconstruction. No other axis has the length of the one that is split.

SLICE, STACK = mj.Grid((48, 44)), mj.Grid((28, 20, 18))
MAPS = (1 + 0.1 * rng.normal(size=(20, 48, 44)) + 1j * rng.normal(size=(20, 1, 1))).astype("c8")
SCANS = {
    "views": (mj.operators.Radon(SLICE, np.arange(52) * np.pi / 52, 61), SLICE, 0),
    "fan": (mj.operators.FanBeam(SLICE, np.arange(52) / 9, 61, source=3, detector=1), SLICE, 0),
    "coils": (mj.operators.Sense(SLICE, MAPS, rng.random(SLICE.shape) < 0.6), SLICE, 0),
    "slices": (mj.operators.Radon(STACK, np.arange(12) * np.pi / 12, 23), STACK, 1),
}
DATA = {name: noisy(operator(disc(grid))) for name, (operator, grid, _) in SCANS.items()}
PRIORS = {
    "variation": lambda grid: mj.priors.TotalVariation(grid, 1e-3 / (1 + 9 * (grid.ndim == 3))),
    "besov": lambda grid: mj.priors.Besov(grid, 1.0, 1e-3, wavelet="haar"),
    "matern": lambda grid: mj.priors.Matern(grid, 1.5, 0.2, 1.0, boundary="periodic"),
}


def reconstructed(scan, prior, data, std=0.05, **options):
    operator, grid, _ = SCANS[scan]
    likelihood = mj.likelihoods.Gaussian(operator, data, std)
    return mj.solve(mj.Posterior(PRIORS[prior](grid), likelihood), **options)


@functools.cache
def on_one_device(scan, prior):
    program = jax.jit(functools.partial(reconstructed, scan, prior)).lower(DATA[scan]).compile()
    return program(DATA[scan]), footprint(program)


def split(scan, devices):
    return place(DATA[scan], devices, *[None] * SCANS[scan][2], "x")


def assert_as_on_one_device(solution, scan, prior):
    """Rounding may move the step at which a solve stops, and so its answer within `tol`."""
    expected, _ = on_one_device(scan, prior)
    assert_close(solution.objective, expected.objective, 1e-5)
    assert_close(solution.value, expected.value, 1e-3)


@pytest.mark.parametrize(
    ("scan", "prior", "kind"),
    [
        ("views", "matern", "Auto"),
        ("coils", "variation", "Auto"),
        ("slices", "variation", "Explicit"),
        exhaustive("views", "besov", "Explicit"),
        exhaustive("views", "variation", "Auto"),
        exhaustive("fan", "variation", "Explicit"),
        exhaustive("coils", "besov", "Explicit"),
        exhaustive("slices", "besov", "Auto"),
        exhaustive("slices", "matern", "Explicit"),
    ],
)
def test_each_device_holds_its_share_of_a_scan(scan, prior, kind):
    data = split(scan, mesh(kind))
    program = jax.jit(functools.partial(reconstructed, scan, prior)).lower(data).compile()
    solution = program(data)
    assert_as_on_one_device(solution, scan, prior)
    assert most_gathered(program) < data.size / 4
    held = {shape[-3:] for shape in shapes(program)} | {shape[-2:] for shape in shapes(program)}
    assert data.sharding.shard_shape(data.shape) in held and data.shape not in held
    if scan == "slices":
        assert STACK.shape not in held and share(solution.value) == 1 / 4
    # Where the image is larger than a device's share of the views, it sets the footprint.
    assert (
        footprint(program)
        < (0.5 if scan in ("coils", "slices") else 0.9) * on_one_device(scan, prior)[1]
    )


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("scan", "kind", "is_set"),
    [
        ("views", "Explicit", False),
        ("views", "Explicit", True),
        ("coils", "Auto", False),
        ("slices", "Auto", True),
        ("slices", "Explicit", False),
    ],
)
def test_a_scan_outside_jit_and_its_failure(scan, kind, is_set):
    data = split(scan, mesh(kind))
    with ambient(mesh(kind), is_set):
        solution = reconstructed(scan, "variation", data)
        with pytest.raises(mj.SolveError) as raised:
            reconstructed(scan, "variation", data, max_steps=3)
    assert_as_on_one_device(solution, scan, "variation")
    assert share(solution.memory.duals[-1]) == 1 / 4
    assert solution.value.sharding.mesh == raised.value.solution.value.sharding.mesh == mesh(kind)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("scan", "kind"), [("views", "Explicit"), ("slices", "Auto")])
def test_gradients_through_a_split_scan(scan, kind):
    def loss(data, std):
        return jnp.sum(reconstructed(scan, "matern", data, std, tol=1e-4).value ** 2)

    slopes = jax.jit(jax.grad(loss, (0, 1)))
    data = split(scan, mesh(kind))
    program = slopes.lower(data, 0.03).compile()
    found = program(data, 0.03)
    assert share(found[0]) == 1 / 4 and most_gathered(program) < data.size / 4
    for ours, expected in zip(found, slopes(DATA[scan], 0.03), strict=True):
        assert_close(ours, expected, 3e-3)


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_a_batch_of_scans_on_two_axes(kind):
    data = place(np.stack([DATA["views"]] * 2), mesh(kind, (2, 2)), "x", "y")
    solutions = jax.jit(jax.vmap(functools.partial(reconstructed, "views", "variation")))(data)
    assert share(solutions.memory.duals[-1]) == 1 / 4
    last = jax.tree.map(lambda x: np.asarray(x)[1], solutions)
    assert_as_on_one_device(last, "views", "variation")


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_tuning_on_a_split_scan(kind):
    def tuned(data):
        likelihood = mj.likelihoods.Gaussian(SCANS["views"][0], data, 0.05)
        return mj.tune(mj.Posterior(PRIORS["variation"](SLICE), likelihood))

    data = split("views", mesh(kind))
    posterior = tuned(data)
    assert posterior.potential.data.sharding == data.sharding
    assert_close(posterior.prior.scale, tuned(DATA["views"]).prior.scale, 0.05)
