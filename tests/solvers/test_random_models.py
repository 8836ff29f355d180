"""Some of the benchmark's random models, and the checks that its judge can be trusted."""

import jax
import numpy as np
import pytest

import mapjax as mj

from .. import convex, drawn, newton
from ..newton import Affine, Term
from ..oracles import differences, noise, photograph, thinned

SEEDS = {
    1: "a Matérn field under two likelihoods",
    72: "a kinked heavy tail under kinked noise, whose own prox would cycle",
    105: "bounds under a stiff Gaussian prior, where the pace falls slowly",
    110: "a plain function under a weak, padded Matérn prior, which needs a preconditioner",
    120: "zero counts under a weak prior, whose rates FFT rounding would lift above zero",
    122: "the same with half a million counts in the brightest cell",
    147: "thousands of steps in which the objective falls and the residual does not",
    152: "Student noise with bounds",
    194: "a Cauchy tail whose majorants must be renewed hundreds of times",
    326: "a Brownian path that is pinned at time 0, and too long to be whitened",
    334: "precise transmission data under a Brownian prior, on which L-BFGS crawls",
    378: "total variation whose rounding costs about as much as the tolerance",
    490: "a force along a level edge that is too weak to move a float32",
    491: "slopes far out in a Cauchy tail, which creep",
    494: "a cell without data, which symmetry holds on a saddle midway up an edge",
    512: "a nonlinear map with many data under a padded Matérn prior",
    656: "a hundred Gauss–Newton steps, whose gains fall slowly and unevenly",
    657: "an exponent near 1, whose slope turns far within the rounding of a step",
    830: "a pinned path under a blur that removes the highest frequency",
    845: "penalties that grow 70,000-fold, and so hide a slow drift",
    884: "the same in inpainting, where a bound holds one datum",
}


@pytest.mark.parametrize("seed", thinned(SEEDS, lambda seed: seed in (1, 122, 326, 334, 494)))
def test_default_settings_reach_the_minimum(seed):
    outcome = drawn.outcome(seed)
    assert outcome["result"] == "converged", f"{SEEDS[seed]}: {outcome}"
    assert abs(outcome["excess"]) < drawn.ACCURACY


@pytest.mark.exhaustive
@pytest.mark.parametrize("seed", [190, 289])
def test_what_float32_cannot_hold_fails_and_says_so(seed):
    outcome = drawn.outcome(seed)
    assert outcome["result"] == "failed"
    assert "float64" in outcome["why"]


@pytest.mark.parametrize("scale", [1e-6, 1e-7, 1e-8, 1e-9])
def test_rounding_costs_nothing_under_very_strong_total_variation(scale):
    grid, photo = mj.Grid((128, 128)), (photograph(128) + 0.05 * noise((128, 128))).astype("f4")
    likelihood = mj.likelihoods.Gaussian(mj.operators.Identity(grid), photo, 0.05)
    u = np.array(mj.solve(mj.Posterior(mj.priors.TotalVariation(grid, scale), likelihood)).value)
    slopes = np.hypot(np.diff(u, axis=0, append=u[-1:]), np.diff(u, axis=1, append=u[:, -1:]))
    objective = np.sum((u - photo) ** 2, dtype=float) / 2 / 0.05**2 + slopes.sum() / 128 / scale
    assert objective == pytest.approx(photo.size * photo.var(dtype=float) / 2 / 0.05**2, rel=1e-5)


def test_the_judge_rejects_a_loose_solve():
    assert drawn.form_of(492).precision == "float32"
    with jax.enable_x64(False):
        model = drawn.Model(492)
        verdict = model.verdict(mj.solve(model.posterior, max_steps=24, throw=False))
    assert verdict.excess > 10 * drawn.ACCURACY
    assert not verdict.holds


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("kind", ["gaussian", "laplace", "poisson", "transmission"])
def test_the_judge_beside_cvxpy(kind):
    model = convex.Model("tv", "valid", kind, "box", 8, float)
    a, y, cells = model.matrix, np.ravel(model.posterior.potential.data), np.eye(64)
    slopes = np.vstack(differences(mj.Grid((8, 8)))) / 64 / 1e-2
    misfits = {
        "gaussian": Term(newton.SQUARE, Affine(a / 0.02, -y / 0.02)),
        "laplace": Term(newton.power(1), Affine(a / 0.04, -y / 0.04)),
        "poisson": Term(newton.Emitted(y), Affine(30 * a, 0.1)),
        "transmission": Term(newton.Transmitted(y, 5000, 0), Affine(a)),
    }
    walls = [Term(newton.Wall(), gap) for gap in (Affine(cells, -0.1), Affine(-cells, 0.7))]
    terms = [Term(newton.power(1), Affine(slopes), 2), misfits[kind], *walls]
    best, solved = newton.minimise(terms, np.zeros(64), np.full(64, 0.4), 60)
    assert solved
    assert newton.total(terms, best) == pytest.approx(model.minimum(), rel=2e-7)
