"""What cannot fit is refused before it is built, and a loop of solves holds on to nothing."""

import gc
import os
from types import SimpleNamespace

import jax
import numpy as np
import pytest
import scipy

import mapjax as mj
from mapjax import capacity, likelihoods, operators, priors

from .oracles import noise

MILLION = np.broadcast_to(np.float32(1), (10**6, 10**6))
IMAGE, VOLUME, LINE = mj.Grid((1000, 1000)), mj.Grid((400, 400, 400)), mj.Grid(24)


def observed(prior, grid):
    points = operators.Points(grid, np.full((1, grid.ndim), 0.5))
    return mj.Posterior(prior, likelihoods.Gaussian(points, [1.0], 0.1))


def noisy(covariance):
    data = np.zeros(IMAGE.shape)
    return likelihoods.Gaussian(operators.Identity(IMAGE), data, covariance=covariance)


def traced(covariance):
    return jax.eval_shape(lambda c: priors.Gaussian(covariance=c), covariance)


def besov(grid):
    return priors.Besov(grid, 4, 1)


def ball_in_l2(prior):
    return mj.small_ball.log_mass(prior, 0.0, 1.0, norm=mj.small_ball.Lp(2), key=jax.random.key(0))


TOO_LARGE = {
    "prior covariance": (lambda: priors.Gaussian(covariance=MILLION), "`covariance`.*Matern"),
    "noise covariance": (lambda: noisy(MILLION), "`covariance`.*`std`"),
    "sparse covariance": (lambda: noisy(scipy.sparse.eye_array(10**6)), "`covariance`.*`std`"),
    "traced covariance": (lambda: traced(jax.ShapeDtypeStruct(MILLION.shape, "f4")), "Matern"),
    "matrix": (lambda: operators.Matrix(MILLION), "`A`.*Linear.*Foreign"),
    "detectors": (lambda: operators.Radon(IMAGE, np.zeros(500), 10**9), r"500, 10+\).*`detectors`"),
    "views": (
        lambda: operators.FanBeam(VOLUME, np.zeros(10**5), 400, source=2, detector=1),
        "fewer `angles`",
    ),
    "lazy angles": (lambda: operators.Radon(IMAGE, MILLION.reshape(-1), 8), "fewer `angles`"),
    "fbp": (lambda: operators.Radon(VOLUME, np.zeros(2000), 400).fbp(0), "fewer slices"),
    "coils": (
        lambda: operators.Sense(IMAGE, np.broadcast_to(1j, (10**5, *IMAGE.shape))),
        "Compress the coils",
    ),
    "function output": (
        lambda: operators.Linear(lambda u: jax.numpy.outer(u, u), IMAGE),
        "subsets",
    ),
    "grid": (lambda: mj.Grid(MILLION.shape), "`shape`.*tiles"),
    "upsampling": (lambda: operators.Upsample(IMAGE, 1000).output_shape, "coarser"),
    "solve": (lambda: observed(besov(grid := mj.Grid((20_000,) * 2)), grid), "`prior`.*tiles"),
    "padding": (
        lambda: observed(priors.Matern(IMAGE, 1, 1.2, 1, max_length=1.7), IMAGE),
        "neumann",
    ),
    "shifts": (lambda: observed(priors.ShiftInvariant(besov(VOLUME)), VOLUME), "fewer `levels`"),
    "starts": (lambda: mj.minimisers(observed(besov(IMAGE), IMAGE), 1000), "`starts`.*fewer"),
    "table": (
        lambda: ball_in_l2(priors.Cauchy.like(besov(IMAGE))),
        "1,000,000 dimensions.*own norm",
    ),
    "Gaussian PSF": (lambda: operators.gaussian_psf(500, 3), "`std` is in cells.*Heat"),
    "disc PSF": (lambda: operators.disc_psf(1e5), "`radius` is in cells"),
    "line PSF": (lambda: operators.line_psf(1e6, 1), "`length` is in cells"),
}


@pytest.mark.parametrize(("request_", "advice"), TOO_LARGE.values(), ids=TOO_LARGE)
def test_what_cannot_fit_is_refused_with_an_alternative(request_, advice, monkeypatch):
    monkeypatch.setattr(capacity, "get_memory_limit", lambda: 4 * 2**30)
    with pytest.raises(ValueError, match=f"(?=.*GiB of memory, and there are 4).*{advice}"):
        request_()


def test_the_limit_is_the_memory_of_the_machine(monkeypatch):
    with jax.default_device(jax.devices()[0]):
        assert capacity.get_memory_limit() > 2**30
    assert 2**30 < capacity.get_memory_limit() < MILLION.nbytes * 5
    with pytest.raises(ValueError, match="18,626 GiB"):
        priors.Gaussian(covariance=MILLION)
    monkeypatch.setattr(capacity, "get_memory_limit", lambda: 2**36)
    assert observed(priors.ShiftInvariant(besov(VOLUME)), VOLUME).prior.shape == VOLUME.shape


LIMIT_BYTES = 3 * 2**27
CGROUPS = {
    "v2 namespace": ("0::/", {"memory.max": LIMIT_BYTES}),
    "v2 own group": ("0::/a/b:c", {"a/memory.max": 2**40, "a/b:c/memory.max": LIMIT_BYTES}),
    "v2 ancestor": ("0::/a/b", {"a/memory.max": LIMIT_BYTES, "a/b/memory.max": "max"}),
    "v1 container": ("4:memory:/docker/1f\n0::/", {"memory/memory.limit_in_bytes": LIMIT_BYTES}),
    "v1 job": (
        "5:cpu:/other\n4:hugetlb,memory:/slurm/job",
        {
            "memory/memory.limit_in_bytes": 2**63 - 4096,
            "memory/other/memory.limit_in_bytes": 1,
            "memory/slurm/job/memory.limit_in_bytes": LIMIT_BYTES,
        },
    ),
}


@pytest.fixture
def mock_cgroup(tmp_path, monkeypatch):
    """Return a function that writes mock cgroup files, which replace the system's."""
    monkeypatch.setattr(capacity, "_CGROUP_MEMBERSHIP", tmp_path / "cgroup")
    monkeypatch.setattr(capacity, "_CGROUP_ROOT", tmp_path)

    def write_files(membership, limits):
        for name, content in {"cgroup": membership, **limits}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")

    return write_files


@pytest.mark.parametrize("name", CGROUPS)
def test_cgroup_limit_is_respected(name, mock_cgroup):
    mock_cgroup(*CGROUPS[name])
    assert mj.Grid((5000, 5000)).size == 25_000_000
    for shape in (8000, 8000), (20_000, 20_000):
        with pytest.raises(ValueError, match=r"there are 0\.375 GiB"):
            mj.Grid(shape)


def test_physical_memory_is_the_limit_without_cgroup_limit(mock_cgroup):
    physical_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    assert capacity.get_memory_limit() == physical_bytes
    mock_cgroup("0::/", {"memory.max": "max"})
    assert capacity.get_memory_limit() == physical_bytes


@pytest.mark.parametrize("host_bytes", [2**31, 2**40])
def test_accelerator_limit_replaces_host_limit(host_bytes, monkeypatch):
    device = SimpleNamespace(memory_stats=lambda: {"bytes_limit": 2**32})
    monkeypatch.setattr(jax, "local_devices", lambda backend: [device] * 2)
    monkeypatch.setattr(jax, "device_count", lambda backend: 2)
    monkeypatch.setattr(capacity, "get_host_memory_limit", lambda: host_bytes)
    assert mj.Grid((30_000, 30_000)).size == 900_000_000
    with pytest.raises(ValueError, match="there are 8 GiB"):
        mj.Grid((40_000, 40_000))


@pytest.mark.parametrize("in_a_lambda", [False, True])
def test_a_loop_of_solves_keeps_nothing(in_a_lambda, compilations):
    prior = priors.Gaussian(np.ones(LINE.shape))

    def held_after(seeds):
        for seed in seeds:
            data, gain = noise(LINE.shape, seed), 1 + seed / 50
            blur = operators.Blur(LINE, [gain], "periodic")
            forward = (lambda u, blur=blur: blur(u)) if in_a_lambda else blur
            value = mj.solve(mj.Posterior(prior, likelihoods.Gaussian(forward, data, 1))).value
        np.testing.assert_allclose(value, gain * data / (1 + gain**2), atol=0.01)
        del value, forward, blur
        gc.collect()
        return len(compilations), len(jax.live_arrays()), len(gc.get_objects())

    before, after = held_after(range(5)), held_after(range(5, 35))
    assert after[:2] == before[:2]
    assert after[2] - before[2] < 30
