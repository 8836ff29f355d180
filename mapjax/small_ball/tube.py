"""The mass of a Gaussian in a sup-norm ball, by sequential Monte Carlo.

Values are drawn in order, each inside the tube. Expectation propagation tells each draw what the
rest of the tube will ask of it, which leaves the weights nearly even.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.special import ndtr, ndtri
from jaxtyping import Array, Float, PRNGKeyArray, Scalar

from .. import device
from ..likelihoods.base import Potential, evaluate
from ..priors import AbstractPrior
from ..priors.synthesis import Expansion
from ..transforms import Cells
from .averaging import STD_ERROR, AbstractAverage, Tally
from .dense import as_dense
from .estimate import Estimate
from .norms import AbstractNorm
from .propagation import BLOCK, Blocks, Gaussian, Markov, in_blocks, propagate, without_site
from .table import descend, mean_height

_POPULATIONS = 32
_MOST_PARTICLES = 2048


class _Step(NamedTuple):
    """What the draw of one x = y − (its mean) needs."""

    low: Array
    high: Array
    tau: Array
    nu: Array
    deviation: Array
    cavity: Array
    """The precision of x given the past and the later sites."""


class _Plan(NamedTuple):
    steps: _Step
    blocks: Blocks
    mean: Array
    log_total: Scalar


def _draw(step: _Step, mean: Array, u: Array) -> tuple[Array, Array]:
    """x − mean, for x in the tube, and the log of its weight."""
    pull, root = step.tau * mean - step.nu, jnp.sqrt(step.cavity)
    # Mirrored so that the tube's middle lies below the cavity's mean, where ndtr is accurate.
    low, high = (root * (end - mean) - pull / root for end in (step.low, step.high))
    sign = jnp.where(low + high > 0, -1, 1).astype(u.dtype)
    far, near = jnp.minimum(sign * low, sign * high), jnp.maximum(sign * low, sign * high)
    below = ndtr(far)
    mass = ndtr(near) - below
    score = jnp.clip(ndtri(below + u * mass), far, near)
    normal = (pull / root + sign * score) / root, jnp.log(mass / root) + score**2 / 2

    # In a narrow or a distant tube those differences are lost, and an exponential law fits instead.
    width = step.high - step.low
    drop = root * width * jnp.maximum(jnp.where(near < -10, -near, -(far + near) / 2), 0)
    area = mean_height(drop)
    t = descend(drop, u * area)
    inwards = jnp.where(sign > 0, step.high, step.low) - mean - sign * t * width
    exponential = inwards, jnp.log(width * area / math.sqrt(2 * math.pi)) + t * drop

    awkward = (near < -10) | (root * width < 0.2)
    move, log_weight = (jnp.where(awkward, a, b) for a, b in zip(exponential, normal, strict=True))
    x = mean + move
    site = (step.tau * x / 2 - step.nu) * x
    return move, log_weight + site - (move / step.deviation) ** 2 / 2 - jnp.log(step.deviation)


def _resample(log_weights: Array, u: Scalar) -> tuple[Array, Scalar]:
    """Ancestors by systematic resampling, and the log of the mean weight."""
    n, top = len(log_weights), jnp.max(log_weights)
    sums = jnp.cumsum(jnp.exp(log_weights - top))
    ends = jnp.floor(n * sums[:-1] / sums[-1] + u).astype(jnp.int32)
    ancestors = jnp.cumsum(jnp.zeros(n, jnp.int32).at[ends].add(1, mode="drop"))
    return ancestors, top + jnp.log(sums[-1] / n)


def _population(
    plan: _Plan, misfit: Callable[[Array], Scalar] | None, particles: int, key: PRNGKeyArray
) -> Scalar:
    """The log of one unbiased estimate."""
    dtype, memory = plan.mean.dtype, plan.blocks.past.shape[-1]
    unroll = device.is_accelerated()

    def block(state: Array, row: Any) -> tuple[Array, tuple]:
        steps, (diagonal, past), index = row
        margin = jnp.finfo(dtype).epsneg
        noise = jax.random.uniform(jax.random.fold_in(key, index), (BLOCK * particles + 1,), dtype)

        def one(values: Array, row: Any) -> tuple[Array, Any]:
            step, column, k, u = row
            move, log_weight = _draw(step, values[k], u + margin)
            innovation = move / step.deviation
            return values + column[:, None] * innovation, (innovation, log_weight)

        rows: Any = (steps, diagonal.T, jnp.arange(BLOCK), noise[1:].reshape(BLOCK, -1))
        means = jnp.matmul(past, state, precision="highest")
        values, (innovations, log_weights) = lax.scan(one, means, rows, unroll=unroll)
        ancestors, log_mean = _resample(jnp.sum(log_weights, 0), noise[0])
        if memory == 1:
            state = values[-1:]
        else:
            state = lax.dynamic_update_slice_in_dim(state, innovations, BLOCK * index, 0)
        return state[:, ancestors], (log_mean, None if misfit is None else (values, ancestors))

    rows = (plan.steps, plan.blocks, jnp.arange(len(plan.blocks.past)))
    _, (log_means, history) = lax.scan(block, jnp.zeros((memory, particles), dtype), rows)
    if misfit is None:
        return jnp.sum(log_means)

    def trace_back(line: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
        return row[1][line], row[0][:, row[1][line]]

    _, paths = lax.scan(trace_back, jnp.arange(particles, dtype=jnp.int32), history, reverse=True)
    offsets = paths.reshape(-1, particles)[: len(plan.mean)].T + plan.mean
    return jnp.sum(log_means) + jax.nn.logsumexp(-jax.vmap(misfit)(offsets)) - math.log(particles)


class Tube(eqx.Module):
    """exp(−Φ(u)) N(mean, ·), with the law of the norm's weighted coefficients."""

    mean: Array
    law: Gaussian
    potential: Potential | None
    frame: Expansion
    noise: Scalar | float = 0
    """The deviation that rounding adds to each."""
    leeways: Array | float = 0
    """What it must be small beside, unless the radius is larger."""

    def plan(self, centre: Array, radius: Scalar) -> _Plan:
        """How to draw inside this ball."""
        offset = self.frame.invert(self.mean - centre).ravel() / radius
        law, mean, tau, nu, log_total = propagate(self.law.scaled(1 / radius), offset)
        cavity = without_site(law.deviations**-2, tau)
        fields = (-1 - mean, 1 - mean, tau, nu, law.deviations, cavity)
        steps = _Step(*map(in_blocks, fields, _Step(-50, 50, 0, 0, 1, 1)))  # type: ignore[arg-type]
        return _Plan(steps, law.blocks(), mean, log_total)


class Populations(AbstractAverage):
    """Populations of particles about one centre, or about two with common noise."""

    tube: Tube
    centres: Float[Array, "arms *shape"]
    radius: Scalar
    plans: _Plan
    key: PRNGKeyArray
    particles: int
    size: int
    trials: int
    most: int | None

    def __init__(
        self, tube: Tube, centres: Array, radius: Scalar, key: PRNGKeyArray, samples: int | None
    ):
        self.tube, self.centres, self.radius, self.key = tube, centres, radius, key
        self.plans, n = lax.map(lambda centre: tube.plan(centre, radius), centres), tube.mean.size
        self.most = 4 * _POPULATIONS if samples is None and n <= 1024 else None
        if samples is None:  # A population must outnumber the variance, which grows with n.
            samples = _POPULATIONS * min(max(n // 32, 128), 1024)
        self.particles = min(max(math.ceil(samples / _POPULATIONS), 2), _MOST_PARTICLES)
        forgetful = isinstance(tube.law, Markov) and tube.potential is None
        self.size = self.particles * (BLOCK if forgetful else n)
        self.trials = max(math.ceil(samples / self.particles), _POPULATIONS)

    def trial(self, key: PRNGKeyArray) -> Array:
        potential = self.tube.potential

        def arm(plan: _Plan, centre: Array) -> Scalar:
            def misfit(y: Array) -> Scalar:
                u = centre + self.tube.frame(self.radius * y.reshape(centre.shape))
                return evaluate(potential, u).astype(y.dtype)  # type: ignore[arg-type]

            return plan.log_total + _population(plan, potential and misfit, self.particles, key)

        return jax.vmap(arm)(self.plans, self.centres)

    def has_enough(self, tally: Tally) -> Array:
        return (tally.std_error <= STD_ERROR) | (tally.trials >= (self.most or 0))

    def estimate(self, tally: Tally) -> Estimate:
        tube, radius = self.tube, self.radius
        truncated = jnp.median(tube.law.deviations) > 0.1 * radius
        lost = jnp.sum((tube.noise / jnp.maximum(tube.leeways, radius)) ** 2) > 0.01
        estimate = tally.estimate(tube.mean.size / 4, tally.is_even(1 / 3) & ~lost, truncated)
        # A population counts for as many samples as would, by themselves, be this precise.
        total = tally.trials * self.particles
        ess = total / (1 + self.particles * jnp.maximum(tally.trials / tally.ess - 1, 0))
        return eqx.tree_at(lambda e: e.ess, estimate, ess)


def is_markov(prior: AbstractPrior, norm: AbstractNorm) -> bool:
    """Whether the norm's coefficients form a Markov chain."""
    on_values = isinstance(eqx.filter_eval_shape(norm.expansion, prior.shape).basis, Cells)
    return (
        on_values and eqx.filter_eval_shape(lambda: prior.synthesis().as_recurrence()) is not None
    )


@eqx.filter_jit
def as_tube(
    prior: AbstractPrior, potential: Potential | None, norm: AbstractNorm, markov: bool
) -> Tube:
    """A Gaussian prior's measure, ready for balls in a sup norm."""
    frame = norm.expansion(prior.shape)
    if not markov:
        dense = as_dense(prior, potential, norm)
        return Tube(dense.mean, dense.law, dense.potential, frame, dense.noise, dense.law.leeways())
    factor, deviations = prior.synthesis().as_recurrence()  # type: ignore[misc]
    scales = jnp.broadcast_to(frame.scales, prior.shape)
    law = Markov(factor * (jnp.roll(scales, 1) / scales), deviations / scales)
    return Tube(jnp.broadcast_to(prior.mean, prior.shape), law, potential, frame)
