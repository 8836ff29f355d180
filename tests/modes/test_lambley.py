"""The statements of Lambley (2023), by their numbers."""

import cvxpy
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize

import mapjax as mj
from mapjax.modes import Verdict
from mapjax.small_ball import Lp, Sup, log_mass, log_ratio

from ..oracles import thinned
from ..small_ball import exact
from ..small_ball.cases import KEY, alternating, assert_agrees, brownian, gaussian, laplace, ranks

VARIANCES = ranks(30) ** -2
PRIOR = mj.priors.Gaussian(VARIANCES)


def two_wells(u):
    return 8 * (u[0] ** 2 - 1) ** 2 + 0.4 * u[0]


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("build", "observed"),
    [(b, o) for b in (gaussian, laplace) for o in (False, True)],
)
def test_2_4_and_2_5_ratios_tend_to_the_difference_of_the_functional(build, observed):
    case = build(1000)
    measure = mj.Posterior(case.measure, two_wells) if observed else case.measure
    curve = mj.modes.ratio_curve(
        measure, case.centre, 0, [0.3, 0.01, 1e-10], norm=case.norm, key=KEY
    )
    energy = np.sum(ranks(1000) ** -2) / 2 if build is gaussian else np.sum(ranks(1000) ** -1.5)
    assert curve.limit == pytest.approx(observed * 8.4 - energy, rel=1e-5)
    gaps = abs(curve.log_ratios.value - curve.limit)
    assert curve.log_ratios.reliable.all() and gaps[0] > 0.03 > 3 * gaps[-1]


def test_2_2_the_cameron_martin_density_moves_the_mean():
    times = ranks(20) / 20
    prior, h = mj.priors.Brownian(times, mean=2.0), 0.3 * np.sin(3 * times)
    draws = jax.vmap(prior.sample)(jax.random.split(KEY, 100_000))
    density = np.exp(jax.vmap(lambda u: mj.modes.shift_log_density(prior, h, u))(draws))
    assert density.mean() == pytest.approx(1, abs=0.01)
    np.testing.assert_allclose(density @ (draws - 2) / len(draws), h, atol=0.02)


@pytest.mark.parametrize(
    ("kind", "p"),
    thinned(
        [("diagonal", p) for p in (1, 1.5, 2, np.inf)] + [("path", p) for p in (1, 2, np.inf)],
        lambda kind, p: p in (2, np.inf) or kind == "diagonal",
    ),
)
def test_3_1_the_bound_against_cvxpy(kind, p):
    times = ranks(30) / 30
    prior, covariance = (
        (PRIOR, np.diag(VARIANCES))
        if kind == "diagonal"
        else (mj.priors.Brownian(times), np.minimum.outer(times, times))
    )
    root, centre = np.linalg.cholesky(covariance), np.sin(7 * times) / ranks(30) ** 0.5
    for radius in np.linalg.norm(centre, p) * np.array([0.02, 0.5, 1.1]):
        xi = cvxpy.Variable(30)
        inside = cvxpy.norm(root @ xi - centre, p) <= radius
        least = cvxpy.Problem(cvxpy.Minimize(cvxpy.sum_squares(xi) / 2), [inside]).solve(
            cvxpy.CLARABEL
        )
        bound = mj.modes.anderson_bound(prior, centre, radius, norm=Lp(p))
        assert bound.value == pytest.approx(-least, rel=2e-4, abs=1e-6)
        np.testing.assert_allclose(bound.nearest, root @ xi.value, atol=5e-3)


@pytest.mark.parametrize("case", [gaussian(1000), brownian(40)], ids=["l2", "sup"])
def test_2_4_and_3_1_hold_for_the_masses(case):
    for radius in (0.25, 0.02):
        ratio = log_ratio(case.measure, case.centre, 0, radius, norm=case.norm, key=KEY)
        bound = mj.modes.anderson_bound(case.measure, case.centre, radius, norm=case.norm)
        assert ratio.value + 4 * ratio.std_error < bound.value < 0


def test_section_5_the_plain_besov_analogue_of_3_1_is_false():
    centre = np.array([10.0, 10.0])
    ratio = exact.laplace_l1(np.ones(2), 10, centre) - exact.laplace_l1(np.ones(2), 10)
    assert ratio > -(centre.sum() - 10) + 0.9
    with pytest.raises(TypeError, match="the bound is false"):
        mj.modes.anderson_bound(mj.priors.Laplace(np.ones(2)), centre, 10, norm=Lp(1))


def test_3_2_a_sequence_that_converges_gains_nothing():
    centre, radii = alternating(1000, 2), np.array([0.25, 0.02, 1e-3])
    nearby = centre * (1 - radii[:, None])
    ratios = log_ratio(gaussian(1000).measure, nearby, centre, radii, norm=Lp(2), key=KEY)
    assert (np.diff(ratios.value) < 0).all() and ratios.value[-1] < 0.01


@pytest.mark.exhaustive
def test_3_3_property_m():
    def model(d):
        return mj.priors.Gaussian(ranks(d) ** -2), 1 / ranks(d), Lp(2)

    curves = mj.modes.m_property(model, [100, 1000], [0.3, 0.01], key=KEY)
    np.testing.assert_allclose(curves.limit, [-50, -500], rtol=1e-5)
    np.testing.assert_allclose(curves.log_ratios.value, [[-12.9, -49.8], [-16.6, -484]], rtol=5e-3)


def test_4_1_the_embedding_constant():
    constant = mj.modes.embedding_constant
    assert constant(PRIOR, norm=Lp(2)) == pytest.approx(1)
    assert constant(PRIOR, norm=Lp(1)) == pytest.approx(VARIANCES.sum() ** 0.5)
    assert constant(mj.priors.Brownian(ranks(30) / 30, 3.0), norm=Sup()) == pytest.approx(
        3, rel=1e-5
    )


def test_1_1_the_growth_condition_can_be_refuted():
    def refuted(power, sign):
        posterior = mj.Posterior(PRIOR, lambda u: sign * jnp.sum(u[3:5] ** 2) ** (power / 2) + u[0])
        return mj.modes.probe_growth(posterior, norm=Lp(2), key=KEY)

    found = [refuted(*jnp.array(x)) for x in [(2, -0.1), (3, -1e-3), (1.5, -5.0), (2, 1.0)]]
    assert [bool(growth.refuted) for growth in found] == [True, True, False, False]
    assert found[0].rates[-1] == pytest.approx(0.1, rel=0.02)


@pytest.mark.exhaustive
def test_4_2_to_4_5_maximisers_tend_to_the_minimiser():
    """In one dimension, where quadrature gives each of them."""

    def potential(u):
        return jnp.sum(jnp.exp(3 * u) - 6 * u)

    def exact_maximiser(r):
        def energy(x):
            return np.exp(3 * x) - 6 * x + x * x / 2

        return scipy.optimize.brentq(lambda x: energy(x + r) - energy(x - r), -1, 1)

    posterior, radii = mj.Posterior(mj.priors.Gaussian([1.0]), potential), [0.6, 0.3, 0.01]
    family = mj.modes.maximising_family(posterior, mj.solve(posterior), radii, norm=Lp(2), key=KEY)
    np.testing.assert_allclose(family.centres[:, 0], list(map(exact_maximiser, radii)), atol=0.03)
    assert family.distances[0] > 0.1 and family.distances[-1] < 0.003
    assert family.gains.value[0] > 0.01 > family.gains.value[-1] >= 0


def verdicts(evidence):
    return evidence.weak, evidence.strong, evidence.generalised


@pytest.mark.exhaustive
def test_2_3_the_ends_of_the_uniform_law_are_only_generalised_modes():
    uniform = mj.modes.Uniform()
    masses = log_mass(uniform, np.array([[0], [0.05], [0.3]]), 0.1, norm=Sup(), key=KEY)
    assert_agrees(masses, np.log([0.1, 0.15, 0.2]))
    end, inner = (mj.modes.assess(uniform, x, norm=Sup(), key=KEY) for x in (0.0, 0.3))
    assert verdicts(end) == (Verdict.REJECTED, Verdict.REJECTED, Verdict.CONSISTENT)
    assert end.weak_gaps.value[-1] == pytest.approx(np.log(2), abs=0.01)
    assert verdicts(inner) == (Verdict.CONSISTENT,) * 3


@pytest.mark.exhaustive  # The manual's page on modes makes the Gaussian test, in the usual run.
@pytest.mark.parametrize("build", [gaussian, laplace])
def test_1_1_and_2_2_the_deeper_well_is_every_kind_of_mode_and_the_other_none(build):
    case = build(30)
    posterior = mj.Posterior(case.measure, two_wells)
    deep, shallow = (mj.solve(posterior, init=x * np.eye(30)[0]) for x in (-1, 1))
    accepted, rejected = (
        mj.modes.assess(posterior, u, norm=case.norm, key=KEY) for u in (deep, shallow)
    )
    assert verdicts(accepted) == (Verdict.CONSISTENT,) * 3
    assert str(accepted).count("consistent with") == 3 and "prove" not in str(accepted)
    assert verdicts(rejected) == (Verdict.REJECTED,) * 3
    assert rejected.weak_gaps.value[-1] == pytest.approx(
        float(shallow.objective - deep.objective), abs=0.02
    )


@pytest.mark.exhaustive
def test_a_gap_that_opens_only_at_small_radii_decides_nothing_early():
    sparse = mj.Posterior(mj.priors.Laplace([1.0, 1e4]), lambda u: 9e3 * u[1])
    assert verdicts(mj.modes.assess(sparse, 0, norm=Sup(), key=KEY)) == (Verdict.CONSISTENT,) * 3
    narrow = mj.priors.Gaussian([1, 1e-12])
    evidence = mj.modes.assess(narrow, [0.1, 1e-5], norm=Lp(2), key=KEY)
    assert verdicts(evidence) == (Verdict.REJECTED,) * 3
