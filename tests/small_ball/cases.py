"""Measures and norms whose balls have exact masses. The benchmarks use them too."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

import mapjax as mj
from mapjax.small_ball import Lp, Sup

from . import exact

KEY = jax.random.key(0)


class Case(NamedTuple):
    measure: object
    norm: object
    centre: np.ndarray
    exact: Callable[[float], float]

    def estimate(self, radius, key=KEY, **options):
        return mj.small_ball.log_mass(
            self.measure, self.centre.copy(), radius, norm=self.norm, key=key, **options
        )

    def radius(self, log_mass):
        """One whose ball has about this mass."""
        low, high = math.log(1e-12), math.log(1e4)
        for _ in range(12):
            radius = float(np.float32(math.exp((low + high) / 2)))
            value = self.estimate(radius, samples=16).value
            if abs(value / log_mass - 1.05) < 0.05:
                break
            low, high = (low, math.log(radius)) if value > log_mass else (math.log(radius), high)
        return radius


def ranks(d):
    return np.arange(1.0, d + 1)


def alternating(d, power):
    return (-1) ** ranks(d) * ranks(d) ** -power


def gaussian(d, shift=1):
    variances, centre = ranks(d) ** -2, shift * alternating(d, 2)
    prior = mj.priors.Gaussian(variances)
    return Case(prior, Lp(2), centre, lambda r: exact.gaussian_l2(variances, r, centre))


def laplace(d, shift=1):
    """B₁² in the norm of B₁⁰."""
    rates, weights, centre = ranks(d) ** 1.5, ranks(d) ** -0.5, shift * alternating(d, 3)
    prior, norm = mj.priors.Laplace(rates), Lp(1, weights)
    return Case(prior, norm, centre, lambda r: exact.laplace_l1(rates, r, centre, weights))


def kinked(d, shift=1):
    rates, centre = ranks(d) ** 1.5, shift * alternating(d, 2)
    return Case(
        mj.priors.Laplace(rates), Lp(2), centre, lambda r: exact.laplace_l2(rates, r, centre)
    )


def besov(d, shift=1, p=1):
    """With Haar wavelets, whose levels hold 1 + 1, 2, 4, … coefficients."""
    n = 2 ** round(math.log2(d))
    prior = mj.priors.Besov(mj.Grid(n), 2.0, 1.0, p, "haar", boundary="periodic")
    levels = 2 ** np.floor(np.log2(np.maximum(np.arange(n), 1)))
    scales, weights = levels ** -(2.5 - 1 / p), levels ** (0.5 - 1 / p)
    centre, coefficients = np.zeros(n), np.zeros(n)
    centre[: n // 2], coefficients[:2] = shift, shift / 2

    def mass(r):
        if p == 1:
            return exact.laplace_l1(1 / scales, r, coefficients, weights)
        return exact.p_exponential_lp_centred(scales, p, r, weights)

    return Case(prior, mj.small_ball.BesovNorm(prior, 0.0, p), centre, mass)


def power(d):
    return besov(d, 0, 1.5)


def cauchy(d):
    scales = ranks(d) ** -1.5
    return Case(
        mj.priors.Cauchy(scales), Lp(2), 0 * scales, lambda r: exact.cauchy_l2_centred(scales, r)
    )


def box(d, family):
    scales, centre = 1 / ranks(d), alternating(d, 1.5)
    prior = {
        "gaussian": lambda: mj.priors.Gaussian(scales**2),
        "laplace": lambda: mj.priors.Laplace(1 / scales),
        "cauchy": lambda: mj.priors.Cauchy(scales),
    }[family]()
    weights = ranks(d) ** -0.5
    return Case(
        prior, Sup(weights), centre, lambda r: exact.product_sup(family, scales, r, centre, weights)
    )


def brownian(d, shift=0.3):
    times = ranks(d) / d
    centre = shift * np.sin(2 * np.pi * times)
    return Case(
        mj.priors.Brownian(times), Sup(), centre, lambda r: exact.brownian_sup(d, r, centre)
    )


CASES = {
    "Gaussian, ℓ²": gaussian,
    "Laplace, ℓ¹": laplace,
    "Laplace, ℓ²": kinked,
    "Besov, B₁⁰": besov,
    "p = 1.5, Bₚ⁰": power,
    "Cauchy, ℓ²": cauchy,
    "Gaussian, sup": lambda d: box(d, "gaussian"),
    "Laplace, sup": lambda d: box(d, "laplace"),
    "Cauchy, sup": lambda d: box(d, "cauchy"),
    "Brownian, sup": brownian,
}


def assert_agrees(estimate, expected, precision=0.05):
    """Reliable, within 4 standard errors, and not by having large ones."""
    estimate = jax.device_get(estimate)
    assert np.all(estimate.reliable), str(estimate)
    assert np.all(abs(estimate.value - np.array(expected)) <= 4 * estimate.std_error), (
        str(estimate),
        expected,
    )
    assert np.all(estimate.std_error < precision), str(estimate)
