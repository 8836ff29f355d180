"""Batches, transformations, memory and mistakes."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mapjax as mj
from mapjax.small_ball import BesovNorm, Lp, Sup, log_mass

from . import exact
from .cases import KEY, assert_agrees, brownian, gaussian, ranks

CASE = gaussian(1000)


def test_centres_and_radii_broadcast(compilations):
    centres, radii = np.outer([0, 1, 2], CASE.centre), np.array([1.0, 0.2])
    estimate = CASE._replace(centre=centres).estimate(radii[:, None])
    assert_agrees(
        estimate, [[exact.gaussian_l2(ranks(1000) ** -2, r, c) for c in centres] for r in radii]
    )
    before = len(compilations)
    CASE._replace(centre=centres[::-1]).estimate(2 * radii[:, None])
    assert len(compilations) == before


@pytest.mark.parametrize("case", [gaussian(30), brownian(30)], ids=["product", "tube"])
def test_under_jit_and_vmap_a_bad_member_is_nan(case):
    def estimate(measure, radius):
        return log_mass(measure, case.centre, radius, norm=case.norm, key=KEY)

    found = jax.jit(jax.vmap(estimate, (None, 0)))(case.measure, jnp.array([0.3, -1]))
    assert_agrees(jax.tree.map(lambda x: x[0], found), case.exact(0.3))
    assert np.isnan(found.value[1]) and not found.reliable[1]


def test_memory_does_not_grow_with_the_samples():
    def memory(samples):
        program = jax.jit(lambda r: CASE.estimate(r, samples=samples)).lower(0.1).compile()
        return program.memory_analysis().temp_size_in_bytes

    assert memory(10**7) < 1.2 * memory(10**4)


def test_the_centre_as_users_have_it():
    expected = CASE._replace(centre=np.zeros(1000)).estimate(0.3).value
    for centre in (0, [0] * 1000, np.zeros(1000, ">i2"), np.zeros(2000, "f2")[::2]):
        assert log_mass(CASE.measure, centre, 0.3, norm=CASE.norm, key=KEY).value == expected


def test_a_derivative_that_is_not_estimated_is_refused():
    case = brownian(40)
    with pytest.raises(NotImplementedError, match="only in a diagonal norm"):
        jax.make_jaxpr(
            jax.grad(lambda c: log_mass(case.measure, c, 0.3, norm=Sup(), key=KEY).value)
        )(case.centre)


def test_a_second_derivative_is_refused():
    with pytest.raises(NotImplementedError, match="no second derivative"):
        jax.make_jaxpr(jax.hessian(lambda radius: CASE.estimate(radius).value))(0.3)


MISTAKES = {
    "`radius` must be positive": {"radius": [0.1, 0]},
    "`radius` must be positive and finite": {"radius": np.nan},
    r"`centre` has shape \(999,\)": {"centre": np.zeros(999)},
    r"`centre` has shape \(1000, 1\)": {"centre": np.zeros((1000, 1))},
    "`centre` must be finite": {"centre": np.full(1000, np.nan)},
    "does not broadcast": {"centre": np.zeros((3, 1000)), "radius": [1, 2]},
    "`weights` has shape": {"norm": Lp(2, np.ones(3))},
    "`norm` is for shape": {"norm": BesovNorm(mj.Grid(8), 0)},
    "`norm` must be like": {"norm": "l2"},
    r"`norm` must be like small_ball.Sup\(\)": {"norm": Sup},
    "`norm` must return one number": {"norm": abs},
    "`samples` must be at least": {"samples": 0},
    "`measure` must be a prior": {"measure": jnp.sum},
    "`rates` must be positive": {
        "measure": eqx.tree_at(lambda p: p.rates, mj.priors.Laplace(np.ones(1000)), jnp.zeros(1000))
    },
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_are_named(message):
    arguments = {"measure": CASE.measure, "centre": 0, "radius": 1, "norm": Lp(2), "key": KEY}
    with pytest.raises((ValueError, TypeError), match=message):
        log_mass(**arguments | MISTAKES[message])


def test_a_norm_is_checked():
    with pytest.raises(ValueError, match="`p` must be at least 1"):
        Lp(0.5)
    with pytest.raises(ValueError, match="`weights` must be positive"):
        Sup([1, 0])
