"""Deterministic references for ``log P(||U - c|| <= r)``, in float64.

``weights`` define the norm ``(sum_l |w_l x_l|^p)^(1/p)``. Per-coordinate arguments broadcast
against each other; the dimension is the broadcast length.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import optimize, special

Array = NDArray[np.float64]
Complex = NDArray[np.complex128]
_LOG_SQRT_2PI = 0.5 * np.log(2 * np.pi)


def _vectors(*args: ArrayLike) -> tuple[Array, ...]:
    out = np.broadcast_arrays(*(np.atleast_1d(np.asarray(a, float)) for a in args))
    if out[0].ndim != 1 or not all(np.isfinite(a).all() for a in out):
        raise ValueError("expected finite scalars or vectors")
    return tuple(out)


def _require_positive(*args: ArrayLike) -> None:
    if not all(np.all(np.isfinite(a) & (np.asarray(a) > 0)) for a in args):
        raise ValueError("radius, scales and weights must be positive and finite")


def _log1p(z: Complex) -> Complex:
    """Complex log1p for Re z >= 0 (NumPy's loses the real part for tiny z)."""
    x, y = z.real, z.imag
    return np.log1p(x) + 0.5 * np.log1p((y / (1 + x)) ** 2) + 1j * np.arctan2(y, 1 + x)


def log_cdf_from_transform(
    log_transform: Callable[[Complex], Complex], t: float, dim: int
) -> float:
    """``log P(S <= t)`` for ``S >= 0``, given the log Laplace transforms of its ``dim`` terms.

    ``log_transform`` maps s of shape (k, 1) to ``log E exp(-s S_l)`` of shape (k, dim).
    The Bromwich integral of ``exp(s t) L(s) / s`` is taken along the vertical line through its
    saddle, where nothing cancels. (The line cannot be bent left: off-centre Laplace transforms
    blow up there.) The trapezoid period is 45 tilted standard deviations, so aliasing is about
    exp(-45); a spectral filter sums the slowly decaying tail met in low dimension.
    """

    tol = 1e-9 if dim <= 1024 else 1e-4  # Each further digit costs minutes in high dimensions.

    def f(z: ArrayLike) -> Complex:  # z = s t
        z = np.atleast_1d(np.asarray(z, complex))
        blocks = np.array_split(z, min(z.size, 1 + z.size * dim // 2**17))
        sums = [log_transform(b[:, None] / t).sum(1) for b in blocks]
        return z - np.log(z) + np.concatenate(sums)

    # The saddle has z >= 1, and f is convex in z, hence unimodal in log z.
    hi = 2.0
    while f(np.exp(hi))[0].real < f(np.exp(hi - 1))[0].real:
        hi += 2.0
    z0 = np.exp(
        optimize.minimize_scalar(
            lambda u: f(np.exp(u))[0].real, bounds=(max(hi - 3, 0), hi), options={"xatol": 1e-7}
        ).x
    )
    f0 = f(z0)[0].real
    y = z0
    while (drop := f0 - f(z0 + 1j * y)[0].real) > 0.05:  # drop ~ (sd y)^2 / 2
        y /= 2
    step = 2 * np.pi * y / (45 * np.sqrt(2 * drop))

    terms, previous = np.array([0.5]), np.nan
    for n in 2 ** np.arange(6, 23):
        terms = np.append(terms, np.exp(f(z0 + 1j * step * np.arange(terms.size, n)) - f0))
        if np.abs(terms[-n // 8 :]).max() < 1e-3 * tol / n:
            total = terms.real.sum()
            break
        total = terms.real @ np.exp(-36 * (np.arange(n) / n) ** 8)
        if abs(total - previous) < tol * total:
            break
        previous = total
    else:
        raise RuntimeError("the contour integral did not converge")
    return min(0.0, float(f0 + np.log(total * step / np.pi)))


def gaussian_l2(
    variances: ArrayLike, radius: float, centre: ArrayLike = 0.0, weights: ArrayLike = 1.0
) -> float:
    """``U_l ~ N(0, variances_l)`` in the weighted l2 norm (generalised noncentral chi-square)."""
    v, c, w = _vectors(variances, centre, weights)
    _require_positive(v, w, radius)
    v, c2 = v * w**2, (c * w) ** 2
    return log_cdf_from_transform(
        lambda s: -0.5 * _log1p(2 * s * v) - s * c2 / (1 + 2 * s * v), radius**2, v.size
    )


def linear_gaussian_posterior_l2(
    variances: ArrayLike,
    gains: ArrayLike,
    data: ArrayLike,
    noise_variances: ArrayLike,
    radius: float,
    centre: ArrayLike = 0.0,
    weights: ArrayLike = 1.0,
) -> float:
    """Normalised posterior for ``data_l = gains_l U_l + noise_l``; gain 0 means unobserved."""
    v, g, y, n, c = _vectors(variances, gains, data, noise_variances, centre)
    _require_positive(v, n)
    posterior = v / (1 + v * g**2 / n)
    return gaussian_l2(posterior, radius, c - posterior * g * y / n, weights)


def laplace_log_transform(q: Complex, m: Array) -> Complex:
    """``log E exp(-q |Z - m|)`` for a standard Laplace Z, m >= 0 and Re q > 0."""
    low = np.where(q.real < 1, q, 1.0)  # factor out the larger of exp(-q m) and exp(-m)
    gap = np.where(q.real < 1, 1 - q, q - 1) * m
    safe = np.where(gap == 0, 1.0, gap)
    decay = np.expm1(-gap)
    between = m * np.where(gap == 0, 1.0, -decay / safe)
    return -low * m + np.log(0.5 * ((2 + decay) / (1 + q) + between))


def laplace_l1(
    alpha: ArrayLike, radius: float, centre: ArrayLike = 0.0, weights: ArrayLike = 1.0
) -> float:
    """``U_l`` with density ``alpha_l exp(-alpha_l |u|) / 2`` in the weighted l1 norm."""
    a, c, w = _vectors(alpha, centre, weights)
    _require_positive(a, w, radius)
    return log_cdf_from_transform(
        lambda s: laplace_log_transform(s * (w / a), a * np.abs(c)), radius, a.size
    )


def laplace_l2(alpha: ArrayLike, radius: float, centre: ArrayLike = 0.0) -> float:
    """The same law in the l2 norm."""
    a, c = _vectors(alpha, centre)
    _require_positive(a, radius)

    def log_transform(s: Complex) -> Complex:
        m, s = a * np.abs(c), s / a**2
        near, far = ((1 + sign * 2 * s * m) / (2 * np.sqrt(s)) for sign in (-1, 1))
        # Where erfcx(x) could overflow it is 2 exp(x^2) - erfcx(-x), and x^2 - s m^2 is small.
        flip = np.where(near.real < 0, -1, 1)
        tails = flip * special.erfcx(flip * near) + special.erfcx(far)
        lead = np.where(flip < 0, 1 / (4 * s) - m, -s * m**2)
        total = (1 - flip) + np.exp(-s * m**2 - lead) * tails
        return np.log(np.sqrt(np.pi / s) / 4 * total) + lead

    return log_cdf_from_transform(log_transform, radius**2, a.size)


def p_exponential_lp_centred(
    scales: ArrayLike, p: float, radius: float, weights: ArrayLike = 1.0
) -> float:
    """Density proportional to ``exp(-|u / scale|^p / p)``, weighted l^p ball (same p) at 0."""
    b, w = _vectors(scales, weights)
    _require_positive(b, w, p, radius)
    k = p * (b * w) ** p
    return log_cdf_from_transform(lambda s: -_log1p(s * k) / p, radius**p, b.size)


def cauchy_l2_centred(scales: ArrayLike, radius: float, weights: ArrayLike = 1.0) -> float:
    """Product Cauchy measure, weighted l2 ball at 0."""
    b, w = _vectors(scales, weights)
    _require_positive(b, w, radius)
    return log_cdf_from_transform(
        lambda s: np.log(special.erfcx(np.sqrt(s) * b * w)), radius**2, b.size
    )


def _log_normal_interval(m: Array, h: Array) -> Array:
    """``log P(|Z - m| <= h)`` for m >= 0, by quadrature where the CDFs would cancel."""
    out, narrow = np.empty_like(m), h * (1 + m) < 1
    x, w = special.roots_legendre(16)
    mn, hn = m[narrow, None], h[narrow, None]
    out[narrow] = special.logsumexp(-0.5 * (mn + hn * x) ** 2, b=hn * w, axis=1) - _LOG_SQRT_2PI
    upper, lower = special.log_ndtr((h - m)[~narrow]), special.log_ndtr((-h - m)[~narrow])
    out[~narrow] = upper + np.log1p(-np.exp(lower - upper))
    return out


def product_sup(
    family: Literal["gaussian", "laplace", "cauchy"],
    scales: ArrayLike,
    radius: float,
    centre: ArrayLike = 0.0,
    weights: ArrayLike = 1.0,
) -> float:
    """``U_l = scales_l Z_l`` with iid standard Z_l, in the norm ``max_l w_l |x_l|``."""
    b, c, w = _vectors(scales, centre, weights)
    _require_positive(b, w, radius)
    m, h = np.abs(c) / b, radius / (w * b)
    if family == "gaussian":
        return float(_log_normal_interval(m, h).sum())
    if family == "laplace":
        mass = -0.5 * (np.expm1(-np.maximum(h - m, 0)) + np.expm1(-h - np.minimum(m, h)))
        return float((np.log(mass) - np.maximum(m - h, 0)).sum())
    if family == "cauchy":
        return float(np.log(np.arctan2(2 * h, 1 + (m - h) * (m + h)) / np.pi).sum())
    raise ValueError(f"unknown family {family!r}")


def _markov_sup(
    first_sd: float, rho: float, sd: float, c: Array, radius: float, nodes: int | None
) -> float:
    """Nystrom recursion, in logs, for ``U_k = rho U_(k-1) + sd Z_k`` kept in a tube about c."""
    _require_positive(first_sd, sd, radius)
    jump = np.abs(c[1:] - rho * c[:-1]).max(initial=abs(c[0]) * sd / first_sd)
    nodes = nodes or int(24 + 5 * radius / sd + 6 * np.sqrt(jump * radius) / sd)
    x, w = special.roots_legendre(nodes)
    x, log_w = radius * x, np.log(radius * w) - _LOG_SQRT_2PI
    log_mass = log_w - np.log(first_sd) - 0.5 * ((x + c[0]) / first_sd) ** 2
    moves = (x[:, None] - rho * x) / sd
    for drift in (c[1:] - rho * c[:-1]) / sd:
        paths = log_mass - 0.5 * (moves + drift) ** 2
        top = paths.max(1)
        log_mass = log_w - np.log(sd) + top + np.log(np.exp(paths - top[:, None]).sum(1))
    return float(special.logsumexp(log_mass))


def brownian_sup(
    n: int, radius: float, centre: ArrayLike = 0.0, horizon: float = 1.0, nodes: int | None = None
) -> float:
    """Brownian motion from 0, sup norm over the times ``k horizon / n``, k = 1..n."""
    sd = np.sqrt(horizon / n)
    return _markov_sup(sd, 1.0, sd, _vectors(centre, np.zeros(n))[0], radius, nodes)


def ornstein_uhlenbeck_sup(
    n: int, correlation: float, radius: float, centre: ArrayLike = 0.0, nodes: int | None = None
) -> float:
    """Unit-variance Matern-1/2 process at n equispaced points with this neighbour correlation."""
    c = _vectors(centre, np.zeros(n))[0]
    return _markov_sup(1.0, correlation, np.sqrt(1 - correlation**2), c, radius, nodes)
