"""What the figures show."""

import io

import jax
import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pytest

import mapjax as mj

from .oracles import noise

matplotlib.use("agg")
GRID = mj.Grid((12, 16))
PRIOR = mj.priors.Matern(GRID, 1.5, 0.2, 1.0, boundary="neumann")


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    plt.close("all")


def test_an_estimate_and_its_history():
    data, mask = noise(GRID.shape), noise(GRID.shape, 1) > -1
    likelihood = mj.likelihoods.Gaussian(mj.operators.Identity(GRID), data, 0.5, mask=mask)
    posterior = mj.Posterior(PRIOR, likelihood)
    solution = mj.solve(posterior, history=True)
    figure = mj.plot.estimate(posterior, solution, std=abs(data))
    shown = {a.get_title(): a.images[0].get_array().filled(np.nan) for a in figure.axes if a.images}
    assert list(shown) == ["Data", "Estimate", "Residual", "Standard deviation"]
    residual = np.where(mask, data - solution.value, np.nan)
    np.testing.assert_allclose(shown["Residual"], residual, atol=1e-6)

    steps, residuals = mj.plot.history(solution).axes[0].lines[0].get_data()
    assert list(steps) == list(range(1, int(solution.steps) + 1))
    assert residuals[-1] == solution.residual < residuals[0]
    with pytest.raises(ValueError, match="history=True"):
        mj.plot.history(mj.solve(posterior))


def holding(value, history=None):
    return mj.Solution(value, value, 0.0, 0.0, 6, 0, False, history=history)


def panels(likelihood, value, grid=GRID):
    posterior = mj.Posterior(
        mj.priors.Matern(grid, 1.5, grid.extent, 1, boundary="neumann"), likelihood
    )
    figure = mj.plot.estimate(posterior, holding(value))
    figure.canvas.draw()
    return {axes.get_title(): axes for axes in figure.axes}


@pytest.mark.parametrize("blank", [None, 100.0])
def test_the_residual_of_counts_is_in_counts(blank):
    u, identity = abs(noise(GRID.shape)), mj.operators.Identity(GRID)
    counts = 3 + (u if blank is None else blank * np.exp(-u)) + 0.5
    likelihood = (
        mj.likelihoods.Poisson(identity, counts, background=3)
        if blank is None
        else mj.likelihoods.Transmission(identity, counts, blank, background=3)
    )
    shown = panels(likelihood, u)["Residual"].images[0].get_array()
    np.testing.assert_allclose(shown, 0.5, atol=1e-4)


def test_readings_are_drawn_where_they_were_taken():
    grid, places = mj.Grid((4, 8), 10.0, origin=(5e6, 100)), np.array([[5e6 + 1.25, 170]])
    likelihood = mj.likelihoods.Gaussian(mj.operators.Points(grid, places), [2.0], 1)
    shown = panels(likelihood, np.full(grid.shape, 0.5), grid)
    (dots,) = shown["Residual"].collections
    np.testing.assert_array_equal(dots.get_offsets(), places[:, ::-1])
    np.testing.assert_allclose(dots.get_array(), [1.5])
    assert shown["Data"].get_ylim() == shown["Estimate"].get_ylim() == (5e6 + 40, 5e6)


def test_k_space_is_on_a_logarithmic_scale():
    u, fourier = noise(GRID.shape), mj.operators.Fourier(GRID, noise(GRID.shape, 1) > 0)
    shown = panels(mj.likelihoods.Gaussian(fourier, fourier(u), 1), u)
    assert isinstance(shown["Data"].images[0].norm, matplotlib.colors.LogNorm)
    assert shown["Residual"].images[0].get_array().max() < 1e-5


def test_a_repeated_residual_is_drawn_once():
    history = np.arange(1, 7), np.array([3.0, 3, 2, 2, 1, 1])
    assert list(mj.plot.history(holding(0, history)).axes[0].lines[0].get_xdata()) == [1, 3, 5, 6]


def test_what_is_compared_shares_one_scale():
    volume = np.arange(24.0).reshape(3, 2, 4)
    figure = mj.plot.compare({"array": volume, "solution": holding(-volume)})
    assert [axes.images[0].get_clim() for axes in figure.axes] == [(-15, 15)] * 2
    with pytest.raises(TypeError, match="must name some arrays"):
        mj.plot.compare([volume])
    with pytest.raises(ValueError, match="shape"):
        mj.plot.compare({"array": volume}, GRID)


@pytest.mark.parametrize("title", ["from $5 to $10", r"$\undefined_a_b$", r"C:\scans\$1_a^2 50%"])
def test_titles_are_literal_text(title):
    figure, svg = mj.plot.compare({title: np.eye(2)}), io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(svg, format="svg")
    assert f">{title}</text>" in svg.getvalue()


def test_titles_bypass_latex():
    with matplotlib.rc_context({"text.usetex": True}):
        assert not mj.plot.compare({"run_1": np.eye(2)}).axes[0].title.get_usetex()


def test_draws_differ():
    first, second = mj.plot.draws(PRIOR, 2, key=jax.random.key(0)).axes[:2]
    assert np.std(first.images[0].get_array() - second.images[0].get_array()) > 0.3


def test_unreliable_ratios_are_left_out():
    reliable = np.array([True, True, False])
    found = mj.small_ball.Estimate(np.arange(3.0), np.ones(3), np.ones(3), reliable, ~reliable)
    axes = mj.plot.ratios(mj.modes.RatioCurve(np.array([1, 0.1, 0.01]), found, 1.5)).axes[0]
    np.testing.assert_array_equal(np.array(axes.lines[0].get_ydata(), float), [0, 1, np.nan])
    assert list(axes.lines[-1].get_ydata()) == [1.5, 1.5]
