"""Two processes with two CPU devices each, which talk over the loopback interface only."""

import socket
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import jax
import numpy as np
import pytest
from jaxlib import _jax

import mapjax as mj

from .meshes import place
from .small_ball import exact

GRID = mj.Grid((20, 18))


def batch(mesh):
    """Each value of the estimate is half its datum."""
    data = np.random.default_rng(0).normal(size=(8, 5)).astype(np.float32)
    data[6, 0] = np.nan

    def estimate(y):
        likelihood = mj.likelihoods.Gaussian(mj.operators.Identity(mj.Grid(5)), y, 1.0)
        return mj.solve(mj.Posterior(mj.priors.Gaussian(np.ones(5)), likelihood)).value

    own = data.reshape(2, 4, 5)[jax.process_index()]
    sharding = jax.NamedSharding(mesh, jax.P("x"))
    values = jax.vmap(estimate)(jax.make_array_from_process_local_data(sharding, own))
    assert len(values.addressable_shards) == 2
    data[6] = np.nan
    for shard in values.addressable_shards:
        np.testing.assert_allclose(shard.data, data[shard.index] / 2, rtol=1e-5)


def views(mesh):
    """Integer counts and their mask, of which neither process sees all, for a few chunks."""
    radon = mj.operators.Radon(GRID, np.arange(12) * np.pi / 12, 25)
    truth = np.linalg.norm(GRID.centres - 0.5, axis=-1) < 0.3
    counts = np.random.default_rng(0).poisson(300 * np.exp(-radon(truth))).astype(np.uint16)
    mask = np.broadcast_to(np.arange(12)[:, None] < 11, counts.shape)

    def solved(counts, mask):
        likelihood = mj.likelihoods.Transmission(radon, counts, blank=300, mask=mask)
        posterior = mj.Posterior(mj.priors.TotalVariation(GRID, 0.03), likelihood)
        return mj.solve(posterior, max_steps=32, throw=False)

    found = solved(*place((counts, mask), mesh, "x"))
    assert not found.memory.duals[-1].is_fully_addressable
    if jax.process_index() == 0:
        expected = solved(counts, mask)
        np.testing.assert_allclose(found.objective, expected.objective, rtol=1e-4)
        np.testing.assert_allclose(found.value, expected.value, atol=1e-3)


def draws(mesh):
    variances, key = np.arange(1.0, 12) ** -2, jax.random.key(0)
    prior, norm = mj.priors.Gaussian(variances), mj.small_ball.Lp(2)
    found = mj.small_ball.log_mass(prior, 0, 0.1, norm=norm, key=key, samples=2**19, mesh=mesh)
    expected = exact.gaussian_l2(variances, 0.1, 0 * variances)
    assert abs(float(found.value) - expected) < 4 * float(found.std_error) < 0.01


@pytest.mark.exhaustive
@pytest.mark.parametrize("work", ["views", "batch draws"])
def test_two_processes(work, monkeypatch):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    for name in ("grpc_proxy", "https_proxy", "http_proxy"):
        monkeypatch.delenv(name, raising=False)
    command, root = [sys.executable, "-m", __name__, address], Path(__file__).parents[1]
    workers = [subprocess.Popen([*command, rank, *work.split()], cwd=root) for rank in "01"]
    try:
        assert [worker.wait(600) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()


if __name__ == "__main__":
    address, rank, *names = sys.argv[1:]
    jax.config.update("jax_num_cpu_devices", 2)
    # Gloo would listen at the machine's own name, and JAX has no setting for that.
    _jax.make_gloo_tcp_collectives = partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
    jax.distributed.initialize(
        address,
        num_processes=2,
        process_id=int(rank),
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
    )
    # Clocks disagree, and must not decide how many steps a process takes at once.
    clock = time.perf_counter
    time.perf_counter = lambda: clock() * (1 + 1000 * int(rank))
    for name in names:
        globals()[name](jax.make_mesh((4,), ("x",)))
