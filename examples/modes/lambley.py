"""Lambley (2023): strong modes under Gaussian priors."""

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.axes import Axes
from panels import GAUSSIAN, KEY, L2, RANKS, bars, draw, two_wells

import mapjax as mj

TIMES = np.arange(1, 129) / 128
PATHS, SUP = mj.priors.Brownian(TIMES), mj.small_ball.Sup()
WELLS = mj.Posterior(mj.priors.Gaussian(RANKS[:100] ** -2), two_wells)


def density(axes: Axes) -> None:
    """(2.2) Weighting Brownian paths by Rₕ shifts them by h"""
    h, draws = 0.2 * np.sin(7 * TIMES), jax.vmap(PATHS.sample)(jax.random.split(KEY, 50_000))
    weights = jnp.exp(jax.vmap(lambda u: mj.modes.shift_log_density(PATHS, h, u))(draws))
    axes.plot(TIMES, h, "--", label="h")
    axes.plot(TIMES, weights @ draws / len(draws), label="the weighted mean")
    axes.set_xlabel("time")


def anderson(axes: Axes) -> None:
    """(2.4) and Proposition 3.1: ratio ≤ bound ≤ 1"""
    radii = np.geomspace(2, 0.02, 9)
    cases = [("ℓ²", GAUSSIAN, 2 * RANKS**-2, L2), ("sup", PATHS, np.sin(2 * np.pi * TIMES), SUP)]
    for name, prior, centre, norm in cases:
        ratios = mj.small_ball.log_ratio(prior, centre, 0, radii, norm=norm, key=KEY)
        bounds = [mj.modes.anderson_bound(prior, centre, r, norm=norm).value for r in radii]
        colour = bars(axes, radii, ratios, label=f"log ratio, {name}")
        axes.plot(radii, bounds, "--", color=colour, label="its bound")


def property_m(axes: Axes) -> None:
    """Corollary 3.3: off E, the ratio tends to 0"""

    def model(d: int) -> tuple:
        ranks = np.arange(1.0, d + 1)
        return mj.priors.Gaussian(ranks**-2), 1 / ranks, L2

    dimensions, radii = [100, 1000, 10_000], np.geomspace(1, 1e-3, 10)
    curves = mj.modes.m_property(model, dimensions, radii, key=KEY)
    for row, d in enumerate(dimensions):
        bars(
            axes,
            radii,
            jax.tree.map(lambda x, row=row: x[row], curves.log_ratios),
            label=f"d = {d}",
        )
    axes.set(yscale="symlog", ylim=(-1e4, -1), ylabel="log ratio")


def maximisers(axes: Axes) -> None:
    """Lemma 4.5: maximisers tend to the mode"""
    posterior = mj.Posterior(WELLS.prior, lambda u: jnp.exp(3 * u[0]) - 6 * u[0])
    radii = np.geomspace(1, 0.1, 7)
    family = mj.modes.maximising_family(posterior, mj.solve(posterior), radii, norm=L2, key=KEY)
    bars(axes, radii, family.gains, label="gain in log-mass")
    axes.plot(radii, family.distances, "s-", label="distance")


def growth(axes: Axes) -> None:
    """Theorem 1.1: the rate of Φ's fall must tend to 0"""
    for power in jnp.array([1.0, 1.5, 2.0]):
        posterior = mj.Posterior(WELLS.prior, lambda u, power=power: -0.1 * abs(u[2]) ** power)
        found = mj.modes.probe_growth(posterior, norm=L2, key=KEY)
        verdict = "refuted" if found.refuted else "not refuted"
        axes.loglog(found.radii, found.rates, "o-", label=f"Φ = −0.1 |u₃|^{power:g}: {verdict}")
    axes.set(xlabel="‖u‖", ylabel="largest −Φ / ‖u‖²")


def gaps(axes: Axes, evidence: mj.modes.Evidence, name: str) -> None:
    print(f"{name}:\n{evidence}\n")
    bars(
        axes, evidence.radii, evidence.strong_gaps, label=f"{name}: {evidence.strong.value} strong"
    )
    label = f"{name}: {evidence.generalised.value} generalised"
    bars(axes, evidence.radii, evidence.generalised_gaps, label=label, marker="x", linestyle=":")
    axes.set_ylabel("gap in log-mass")


def uniform(axes: Axes) -> None:
    """Definition 2.3: the uniform law on [0, 1]"""
    for point in (0.0, 0.3):
        gaps(axes, mj.modes.assess(mj.modes.Uniform(), point, norm=SUP, key=KEY), f"{point}")


def wells(axes: Axes) -> None:
    """Theorem 1.1: only the deeper well is a mode"""
    for name, side in [("deep", -1), ("shallow", 1)]:
        candidate = mj.solve(WELLS, init=side * np.eye(100)[0])
        gaps(axes, mj.modes.assess(WELLS, candidate, norm=L2, key=KEY), name)


draw(__doc__, "lambley.png", [density, anderson, property_m, maximisers, growth, uniform, wells])
