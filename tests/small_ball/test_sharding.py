"""Draws shared by a mesh, and estimates that can be watched and stopped."""

import _thread
import re
import signal
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats

import mapjax as mj
from mapjax.small_ball import Lp, log_mass, log_ratio, looping
from tests.meshes import exhaustive, mesh, most_gathered, place, shapes

from .cases import KEY, Case, assert_agrees, brownian, gaussian
from .exact import laplace_l1


def own_norm(d):
    """No draw lands in its ball, so this anneals. That reaches only about half as many values."""
    rates = np.ones(d // 2 + 1)
    prior, centre = mj.priors.Laplace(rates), 0 * rates
    return Case(prior, lambda u: jnp.sum(abs(u)), centre, lambda r: laplace_l1(rates, r, centre))


def principal(d):
    turn = scipy.stats.ortho_group.rvs(d, random_state=0)
    case = gaussian(d, 0)
    covariance = turn * np.asarray(case.measure.variances, float) @ turn.T
    return case._replace(measure=mj.priors.Gaussian(covariance=covariance))


def posterior(d):
    """Φ doubles the prior's precision."""
    case, rates = gaussian(d, 0), np.arange(1.0, d + 1) ** 2
    measure = mj.Posterior(case.measure, lambda u: jnp.sum(rates * u**2) / 2)
    return Case(measure, Lp(2), case.centre, lambda r: case.exact(r * 2**0.5))


@pytest.mark.parametrize(
    ("build", "radius", "trials", "kind"),
    [
        (gaussian, 0.1, 128, "Explicit"),
        exhaustive(gaussian, 0.1, 128, "Auto"),
        exhaustive(brownian, 0.3, 32, "Auto"),
        exhaustive(principal, 0.1, 128, "Explicit"),
        exhaustive(posterior, 0.1, 128, "Auto"),
        exhaustive(own_norm, 0.5, 128, "Explicit"),
    ],
)
def test_each_device_makes_its_share_of_the_draws(build, radius, trials, kind):
    case = build(11)
    with jax.set_mesh(mesh(kind)):
        program = jax.jit(case.estimate).lower(radius, KEY).compile()
        assert_agrees(program(radius, KEY), case.exact(radius), 0.15)
    lengths = case.centre.size, 128  # A draw has a value for each coordinate, or for each particle.
    batches = {shape[0] for shape in shapes(program) if len(shape) > 1 and shape[-1] in lengths}
    assert trials // 4 in batches
    if build is not posterior:  # Its set-up happens to probe Φ at as many points.
        assert trials not in batches
    assert most_gathered(program) <= 2 * trials


@pytest.mark.exhaustive
@pytest.mark.parametrize(("build", "radius"), [(gaussian, 0.1), (brownian, 0.3), (own_norm, 1.0)])
def test_a_mesh_that_divides_no_count(build, radius, monkeypatch):
    case, chunk, seen = build(11), looping._chunk, set()

    def noting_devices(loop, *rest):
        seen.update(loop.key.devices())
        return chunk(loop, *rest)

    monkeypatch.setattr(looping, "_chunk", noting_devices)
    estimate = case.estimate(radius, mesh=mesh("Explicit", (3,)), samples=1001)
    assert_agrees(estimate, case.exact(radius), 0.15)
    assert len(seen) == 3


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_ratios_batches_and_gradients_on_a_mesh(kind):
    case, radii = gaussian(11), np.float32([0.4, 0.2, 0.1, -1])
    expected = [case.exact(r) - gaussian(11, 0).exact(r) for r in radii[:3]]

    def ratio(radius, **options):
        return log_ratio(case.measure, case.centre, 0, radius, norm=case.norm, key=KEY, **options)

    batch = jax.device_get(jax.jit(jax.vmap(ratio))(place(radii, mesh(kind), "x")))
    assert_agrees(jax.tree.map(lambda x: x[:3], batch), expected)
    assert np.isnan(batch.value[3]) and not batch.reliable[3]
    assert_agrees(ratio(place(radii[:2], mesh(kind, (2,)), "x")), expected[:2])

    slope = jax.grad(lambda radius: case.estimate(radius, mesh=mesh(kind)).value)
    difference = (case.exact(0.101) - case.exact(0.099)) / 0.002
    assert slope(0.1) == pytest.approx(difference, rel=0.01)
    assert jax.jit(slope)(0.1) == pytest.approx(difference, rel=0.01)


def test_a_mesh_is_checked():
    with pytest.raises(TypeError, match="`mesh`"):
        gaussian(11).estimate(0.1, mesh=jax.devices())


def test_the_bar_obeys_its_switch_and_fills(capsys):
    case = gaussian(11)
    for progress in (None, False):
        case.estimate(0.1, progress=progress)
    assert capsys.readouterr().err == ""
    case.estimate([0.1, 0.2], progress=True)
    assert re.search(r"100%.*ball 2 of 2, sampling\n$", capsys.readouterr().err)


def test_a_long_estimate_shows_a_bar_and_stops_at_ctrl_c(capsys, monkeypatch, request):
    # A process that was started in the background ignores Ctrl-C.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    monkeypatch.setattr(mj.progress, "_QUIET_SECONDS", 0.01)
    show, calls = looping.Watch._show, []

    def then_interrupt(*arguments):
        show(*arguments)
        calls.append(threading.Timer(0.3, _thread.interrupt_main))
        if len(calls) == 3:
            calls[-1].start()

    monkeypatch.setattr(looping.Watch, "_show", then_interrupt)
    case = gaussian(11)
    with pytest.raises(KeyboardInterrupt):
        log_mass(case.measure, case.centre, 0.1, norm=case.norm, key=KEY, samples=2**30)
    shown = capsys.readouterr().err
    assert "sampling" in shown and "100%" not in shown
