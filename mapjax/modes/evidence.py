"""Weighing a candidate against the three definitions of a mode."""

import dataclasses
import enum
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from ..inputs import shaped
from ..likelihoods.base import anchored, likelihoods_in
from ..posterior import Posterior
from ..priors import AbstractPrior
from ..small_ball import Estimate
from ..small_ball.model import Model
from ..small_ball.norms import Norm
from ..solvers import solve
from .maximisers import climb

_STARTS, _RIVALS, _DECADES = 16, 3, 10


class Verdict(enum.Enum):
    """What a finite set of balls can say. It can reject a mode, and never prove one."""

    CONSISTENT = "consistent with being"
    REJECTED = "rejected as"
    UNDECIDED = "undecided as"


@dataclasses.dataclass(frozen=True)
class Evidence:
    """For each kind of mode, a verdict, and at each radius a gap in log-mass that must tend to 0.

    Attributes:
        weak, strong, generalised: The verdicts.
        radii: Those that were tried, and gave reliable estimates.
        weak_gaps: How far the candidate's ball is below that of the best fixed rival.
        strong_gaps: How far it is below the heaviest ball that was found.
        generalised_gaps: How far the heaviest ball within two radii of it is below that.
        tolerance: The gap that counts as none. It allows for the accuracy of `solve`.
        rivals: The points that it was compared with.
    """

    weak: Verdict
    strong: Verdict
    generalised: Verdict
    radii: np.ndarray
    weak_gaps: Estimate
    strong_gaps: Estimate
    generalised_gaps: Estimate
    tolerance: float
    rivals: Array

    def __repr__(self) -> str:
        kinds = [
            ("weak", self.weak, self.weak_gaps),
            ("strong", self.strong, self.strong_gaps),
            ("generalised strong", self.generalised, self.generalised_gaps),
        ]
        lines = [
            f"{verdict.value} a {kind} mode: the gap in log-mass is {gaps.value[-1]:.3f} "
            f"± {gaps.std_error[-1]:.2g} at radius {self.radii[-1]:.2g}"
            for kind, verdict, gaps in kinds
        ]
        if self.weak_gaps.truncated[-1]:
            lines.append("At that radius the evidence is about this grid, and not its limit.")
        return "\n".join(lines)


def assess(
    measure: AbstractPrior | Posterior,
    candidate: Any,
    *,
    norm: Norm,
    key: PRNGKeyArray,
    rivals: Any = None,
) -> Evidence:
    """Report the evidence that `candidate` is a weak, a strong or a generalised strong mode.

    The rivals are local minimisers of I, found from the candidate and from draws of the prior. The
    radius falls by tens until each gap has settled. A well that no start leads to is not seen.

    Args:
        measure: A posterior, or a prior.
        candidate: A value of u, or a `Solution`.
        norm: That of the balls.
        key: A JAX random key.
        rivals: More points to compare with, along the first axis.
    """
    model = Model(measure, norm)
    shape = model.prior.shape
    candidate = shaped(model.as_centres(candidate, "candidate"), "candidate", shape)
    starts, search, score = jax.random.split(key, 3)
    draws = jax.lax.map(model.prior.sample, jax.random.split(starts, _STARTS)).astype(model.dtype)
    found = _minimisers(measure, candidate, draws)
    if rivals is not None:
        found += list(model.as_centres(rivals, "rivals").reshape(-1, *shape))
    levels = np.array([measure.onsager_machlup(u) for u in [candidate, *found]])
    order = np.argsort(levels[1:])[:_RIVALS]
    rivals = jnp.stack([found[index] for index in order])
    # The first of those found is the candidate, refined: what it gains is the error of a solve.
    error = np.clip(np.nan_to_num(levels[0] - levels[1]), 0, 2e-5 * _magnitude(measure, found[0]))
    tolerance = float(0.02 + error + 4 * np.finfo(model.dtype).eps * abs(levels[1 + order[0]]))
    is_worse = bool(levels[0] > levels[1 + order[0]] + tolerance)

    # The first ball is small beside the prior, and does not reach a rival that matters.
    radius = float(np.median(jax.vmap(model.norm)(draws - model.prior.mean))) / 10
    if is_worse:
        radius = min(radius, float(model.norm(rivals[0] - candidate)) / 3)
    radii: list[float] = []
    rows: list[Estimate] = []
    for decade in range(_DECADES):
        row = _gaps(model, candidate, rivals, radius / 10**decade, search, score)
        if rows and not (rows[-1].reliable.all()):
            del radii[-1], rows[-1]
        radii.append(radius / 10**decade)
        rows.append(row)
        verdicts = _verdicts(rows, tolerance, is_worse)
        if Verdict.UNDECIDED not in verdicts:
            break
    gaps = [jax.tree.map(lambda *x, k=k: np.stack(x)[:, k], *rows) for k in range(3)]
    return Evidence(*verdicts, np.array(radii), *gaps, tolerance, rivals)  # type: ignore[call-arg,arg-type]


def _minimisers(measure: AbstractPrior | Posterior, candidate: Array, draws: Array) -> list[Array]:
    if not isinstance(measure, Posterior):
        return [jnp.broadcast_to(measure.mean, measure.shape).astype(candidate.dtype)]
    starts = [candidate] if measure.is_convex else [candidate, *draws]
    solutions = [solve(measure, init=u, tol=3e-4, throw=False, progress=False) for u in starts]
    return [s.value for s in solutions if jnp.isfinite(s.objective)] or [candidate]


def _magnitude(measure: AbstractPrior | Posterior, u: Array) -> float:
    """What the accuracy of `solve` is relative to. A plain Φ has an arbitrary constant."""
    if not isinstance(measure, Posterior):
        return 0.0
    likelihoods = likelihoods_in(measure.potential)
    return float(measure.prior.onsager_machlup(u) + sum(anchored(term, u) for term in likelihoods))


def _gaps(
    model: Model, candidate: Array, rivals: Array, radius: float, search: Array, score: Array
) -> Estimate:
    """The weak, the strong and the generalised gap at one radius."""

    def heaviest(centres: Array, beside: Array) -> tuple[Array, Estimate]:
        ratios = model.estimate({"a": centres, "b": beside}, radius, score, anneal=False)
        best = int(np.argmax(np.where(ratios.reliable, ratios.value, np.inf)))
        return centres[best], jax.tree.map(lambda x: x[best], ratios)

    top, weak = heaviest(rivals, candidate)
    strong = weak
    if weak.reliable and model.estimator.is_differentiable:
        top, strong = heaviest(jnp.stack([top, climb(model, top, radius, search)]), candidate)
    distance = float(model.norm(top - candidate))
    near = candidate + (top - candidate) * (2 * radius / max(distance, 2 * radius))
    generalised = model.estimate({"a": top, "b": near}, radius, score, anneal=False)
    generalised = strong if strong.value < generalised.value else generalised
    return jax.tree.map(lambda *x: np.stack(x), weak, strong, generalised)


def _verdicts(rows: list[Estimate], tolerance: float, is_worse: bool) -> list[Verdict]:
    """A gap is closed if it stays within the tolerance, and open if it has settled above it.

    On the way to zero a gap may rise, so a rise counts only if I says that a rival is better.
    """
    if len(rows) < 3 or not rows[-1].reliable.all():
        return [Verdict.UNDECIDED] * 3
    gaps = np.array([row.value for row in rows[-3:]])
    changes = np.diff(gaps, axis=0)
    closed = (gaps[2] <= tolerance) & (changes[1] <= tolerance) & (not is_worse)
    settled = changes[1] >= -0.2 * gaps[1] if is_worse else np.all(abs(changes) <= 0.2 * gaps[1], 0)
    open_ = settled & (gaps[2] - 4 * rows[-1].std_error > tolerance)
    return [
        Verdict.CONSISTENT if yes else Verdict.REJECTED if no else Verdict.UNDECIDED
        for yes, no in zip(closed, open_, strict=True)
    ]
