"""Programs as they are lowered for a GPU or a TPU. Only that device would show a fault."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import mapjax as mj
from mapjax.small_ball import Lp, Sup, log_mass, log_ratio

from .oracles import noise

KEY = jax.random.key(0)
LINE, PLANE, SMALL = mj.Grid(64), mj.Grid((48, 50)), mj.Grid((12, 10))
MATRIX = noise((40, 64)).astype(np.float32) / 8
BESOV, MATERN = mj.priors.Besov(PLANE, 1.0, 0.1), mj.priors.Matern(PLANE, 1.5, 0.2, 1.0)
BLUR = mj.operators.Blur(PLANE, mj.operators.disc_psf(2))
RADON = mj.operators.Radon(PLANE, np.arange(40) / 13, 60)
DARCY = mj.operators.Darcy(SMALL, [(0.3, 0.4), (0.6, 0.5)], source=1.0)


@pytest.fixture(autouse=True)
def _schedules_for_accelerators(monkeypatch):
    monkeypatch.setattr(mj.device, "is_accelerated", lambda: True)


def fit(prior, forward, shape=None, **options):
    """The estimate, as a function of one number in the data."""

    def estimate(level):
        data = jnp.full(shape or forward.output_shape, level)
        likelihood = mj.likelihoods.Gaussian(forward, data, 0.1)
        return mj.solve(mj.Posterior(prior, likelihood), **options).value

    return estimate


def slope(function):
    return jax.grad(lambda x: jnp.sum(function(x)))


def product(u):
    return jnp.tanh(MATRIX @ u)


def filtered(u):
    return jnp.convolve(jnp.exp(u), jnp.ones(3), "same")


SOLVES = {
    "ADMM": fit(BESOV, BLUR),
    "dense ADMM": fit(mj.priors.Besov(LINE, 1.0, 0.1), mj.operators.Matrix(MATRIX)),
    "conjugate gradients": fit(MATERN, BLUR),
    "kriging": fit(MATERN, mj.operators.Points(PLANE, [(0.2, 0.3), (0.5, 0.6)])),
    "FISTA": fit(BESOV, RADON),
    "splitting": fit(mj.priors.TotalVariation(PLANE, 0.1), BLUR),
    "dense splitting": fit(mj.priors.TotalVariation(LINE, 0.1), mj.operators.Matrix(MATRIX)),
    "complex splitting": fit(BESOV, mj.operators.Sense(PLANE, np.ones((2, 48, 50)) + 1j)),
    "Darcy": fit(mj.priors.Matern(SMALL, 1.0, 0.2, 1.0), DARCY),
    "Gauss–Newton": fit(mj.priors.Besov(LINE, 1.0, 0.1), product, (40,)),
    "a convolution": fit(mj.priors.Gaussian(np.ones(64)), filtered, (64,)),
    "L-BFGS": fit(mj.priors.Gaussian(np.ones(64)), product, (40,), optimiser=optax.lbfgs()),
}
SOLVES |= {
    "a gradient": slope(SOLVES["ADMM"]),
    "a gradient by splitting": slope(SOLVES["dense splitting"]),
    "a gradient through Darcy": slope(SOLVES["Darcy"]),
    "a batch": lambda level: jax.vmap(SOLVES["Gauss–Newton"])(level * jnp.ones(3)),
}


def ball(measure, norm):
    return lambda radius: log_mass(measure, 0.1, radius, norm=norm, key=KEY).value


def observed(prior):
    return mj.Posterior(prior, mj.likelihoods.Gaussian(product, np.zeros(40, np.float32), 1.0))


WAVELETS, FIELD = mj.priors.Besov(LINE, 1.0, 0.1), mj.priors.Matern(LINE, 1.5, 0.2, 1.0)
NORM = mj.small_ball.BesovNorm(WAVELETS, 0.0)
BALLS = {
    "tilting": ball(WAVELETS, NORM),
    "tables": lambda r: log_ratio(mj.priors.Cauchy(np.ones(9)), 1, 0, r, norm=Lp(2), key=KEY).value,
    "annealing": ball(mj.priors.Laplace(np.ones(64)), lambda u: jnp.linalg.norm(MATRIX @ u)),
    "a posterior": ball(observed(WAVELETS), NORM),
    "a ball's gradient": slope(ball(WAVELETS, NORM)),
    "principal axes": ball(FIELD, Lp(2)),
    "traced axes": lambda x: ball(mj.priors.Matern(LINE, 1.5, 0.2, x), Lp(2))(0.5),
    "a traced tube": lambda x: ball(observed(mj.priors.Matern(LINE, 1.5, 0.2, x)), Sup())(0.5),
    "a tube": ball(FIELD, Sup()),
    "a Markov tube": ball(mj.priors.Brownian(LINE.axes[0]), Sup()),
}
RARELY = {"a gradient by splitting", "a gradient through Darcy", "a batch"}
RARELY |= {"tables", "a posterior", "a ball's gradient", "traced axes", "a traced tube"}


def cases(functions):
    return [
        pytest.param(function, id=name, marks=[pytest.mark.exhaustive] * (name in RARELY))
        for name, function in functions.items()
    ]


def lowered(function, *arguments):
    """Its text, once it is known to call no Python and to round no float32 product."""
    exported = jax.export.export(jax.jit(function), platforms=["cuda", "tpu"])(*arguments)
    program = exported.mlir_module()
    assert not re.search(r"custom_call @\w*callback|stablehlo\.(send|recv|outfeed)", program)
    products = re.findall(r"stablehlo\.(?:dot_general|dot|convolution)\b.*", program)
    assert [line for line in products if "HIGHEST" not in line and "f32>" in line] == []
    return program


@pytest.mark.parametrize("function", cases(SOLVES | BALLS))
def test_full_precision_no_callback_and_no_float64(function):
    assert "f64>" not in lowered(function, np.float32(0.5))


def test_a_users_products_need_no_accelerator_to_be_present(monkeypatch):
    """They may lie deep in its loops and branches."""
    monkeypatch.undo()

    def forward(u):
        def step(_, v):
            return jax.lax.cond(v[0] > 0, lambda: product(v) @ MATRIX, lambda: v)

        return jax.lax.fori_loop(0, 2, jax.checkpoint(step), u)

    assert "40x64" in lowered(fit(mj.priors.Gaussian(np.ones(64)), forward, (64,)), np.float32(1))


def test_the_checks_see_what_they_look_for(x64):
    assert "f64>" in lowered(SOLVES["dense ADMM"], np.float64(0.5))
    with pytest.raises(AssertionError):
        lowered(product, np.ones(64, np.float32))
    with pytest.raises(NotImplementedError, match="callback"):
        lowered(lambda x: jax.pure_callback(np.sin, x, x), np.float32(0.5))
