"""Agapiou, Burger, Dashti and Helin (2017): MAP estimates under Besov priors."""

import numpy as np
from matplotlib.axes import Axes
from panels import B10, BESOV, KEY, RANKS, bars, draw

import mapjax as mj


def hellinger(axes: Axes) -> None:
    """Kakutani: the Hellinger product, for s = 2"""
    for power in (1.8, 2.0, 2.3, 3.0):
        test = mj.modes.kakutani(BESOV, RANKS**-power)
        verdict = "equivalent" if test.equivalent else "singular"
        axes.semilogx(RANKS, np.exp(test.log_products), label=f"h = ℓ^−{power}: {verdict}")
    axes.set_xlabel("coefficients")


def density(axes: Axes) -> None:
    """The ratio of balls at u − h and u tends to Rₕ(u)"""
    u, h, radii = (-1) ** RANKS * RANKS**-3, RANKS**-3.5, np.geomspace(3, 1e-5, 12)
    ratios = mj.small_ball.log_ratio(BESOV, u - h, u, radii, norm=B10, key=KEY)
    bars(axes, radii, ratios, label="log ratio")
    axes.axhline(mj.modes.shift_log_density(BESOV, h, u), linestyle="--", label="log Rₕ(u)")


def regularity(axes: Axes) -> None:
    """Draws of B₁² lie in B₁ᵗ when t < 1"""
    orders = [0.5, 0.9, 1.0, 1.5]
    found = mj.modes.draw_regularity(mj.priors.Besov(mj.Grid(2**16), 2.0, 1.0), orders, key=KEY)
    for t, sums, finite in zip(orders, found.level_sums, found.finite, strict=True):
        axes.semilogy(np.cumsum(sums), label=f"t = {t}: {'finite' if finite else 'infinite'}")
    axes.set(xlabel="finest level", ylabel="norm of one draw")


def consistency(axes: Axes) -> None:
    """MAP estimates as the observation is repeated"""
    grid = mj.Grid(64)
    prior, truth = mj.priors.Besov(grid, 1.5, 1.0), np.sign(np.sin(9 * grid.axes[0]))
    counts, norm = 10.0 ** np.arange(6), mj.small_ball.BesovNorm(prior, 1.0)
    maps = {
        "injective": mj.operators.Blur(grid, [0.2, 0.6, 0.2]),
        "with a gap": mj.operators.Mask(grid, abs(grid.axes[0] - 0.35) > 0.1),
    }
    for name, forward in maps.items():
        found = mj.modes.consistency(prior, forward, truth, 0.5, counts, norm=norm, key=KEY)
        (line,) = axes.loglog(counts, found.errors, "o-", label=f"{name}: u, in B₁¹")
        axes.loglog(counts, found.data_errors, ":", color=line.get_color(), label=f"{name}: G(u)")
    axes.set(xlabel="observations", ylabel="error")


draw(__doc__, "agapiou.png", [hellinger, density, regularity, consistency])
