"""Splitting minimises the models of a problem that needs it: see `needs_splitting`."""

from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Scalar

from ...draws import random_signs
from ...likelihoods.base import Potential
from ...priors.laws import Normal
from ...priors.penalties import EITHER_BOUNDARY, Shrinkage, Split
from ..method import square_norm
from ..solution import Memory
from ..splitting.composite import Composite
from ..splitting.start import remembered, started
from .model import AbstractStep, Guidance, Model, Proposal
from .nested import minimised
from .terms import Kinks, Terms

_STEPS_TO_COME = 30  # What damping is taken to hide, in steps like the present one.


class _Penalties(eqx.Module):
    """The prior's terms, in the form of a law. Every point that is tried lies within the bounds."""

    quadratic: ClassVar[bool] = False

    problem: Composite

    @property
    def heavy_tailed(self) -> bool:
        return self.problem.posterior.prior.law.heavy_tailed

    def energy(self, x: Array) -> Scalar:
        return jnp.sum(self._energies(x))

    def rise(self, start: Array, end: Array) -> Scalar:
        return jnp.sum(self._energies(end) - self._energies(start))

    def _energies(self, candidate: Array) -> Array:
        return jnp.concatenate(self.problem.own_energies(candidate), None)


class Constrained(eqx.Module):
    """A composite problem, in the form of a `Problem` whose coefficients are its candidates."""

    problem: Composite

    @property
    def law(self) -> _Penalties:
        return _Penalties(self.problem)

    @property
    def potential(self) -> Potential:
        return self.problem.posterior.potential

    def value(self, candidate: Array) -> Array:
        return self.problem.value(self.problem.point(candidate))

    def zeros(self) -> Array:
        return self.problem.candidate(self.problem.start(None))


class _Tangent(eqx.Module):
    """The terms that stand in for Φ: any kinks, any sum of squares, and the damping."""

    problem: Composite
    model: Model
    damping: Scalar
    plain: tuple[Potential, ...]

    def __call__(self) -> tuple[list[Split], tuple[Potential, ...]]:
        model, kinks, x = self.model, self.model.kinks, self.problem.point(self.model.point)
        squares = len(model.errors) > kinks.size

        def images(y: Array) -> list[Array]:
            move = jax.jvp(self.problem.candidate, (x,), (y - x,))[1]
            rows = model.errors + model.jacobian(move)
            return [*kinks.parts(rows), *[rows[kinks.size :]] * squares]

        misfit = Shrinkage(Normal(), jnp.ones_like(self.damping), 1)
        drag = Shrinkage(Normal(), jnp.sqrt(self.damping), x.ndim)
        splits = [
            Split(images, [*kinks.penalties, *[misfit] * squares]),
            Split(lambda y: [y - x], [drag], lambda _: [1], EITHER_BOUNDARY),
        ]
        return splits, self.plain


class BySplitting(AbstractStep[tuple[Memory, Array]]):
    """It remembers the duals and penalties, and the most steps that it has taken."""

    problem: Composite
    terms: Terms

    def memory(self, point: Array, errors: Array, kinks: Kinks) -> tuple[Memory, Array]:
        kept = eqx.filter_eval_shape(self.problem.images, point)[: self._kept]
        squares = [errors[kinks.size :]] * bool(self.terms.smooth)
        duals = [jnp.zeros_like(like) for like in (*kept, *kinks.parts(errors), *squares, point)]
        return Memory(duals, jnp.ones(len(duals), point.dtype)), jnp.int32(0)

    def handed_on(self, memory: tuple[Memory, Array]) -> Memory:
        """The part that also belongs to the problem itself."""
        (duals, growth), end = memory[0], -1 - bool(self.terms.smooth)
        return Memory(duals[:end], growth[:end])

    def propose(
        self, model: Model, memory: tuple[Memory, Array], guidance: Guidance
    ) -> tuple[Proposal, tuple[Memory, Array]]:
        here, (known, usual), kinks = model.point, memory, model.kinks
        signs = random_signs(jax.random.key(0), here.shape, here.dtype)
        probed = model.jacobian(signs)
        stiffness = 2 * model.squares(probed)
        for g, part in zip(kinks.penalties, kinks.parts(probed), strict=True):
            stiffness += g.stiffness() * square_norm(part)
        damping = jnp.fmax(guidance.damping, jnp.finfo(here.dtype).eps * stiffness / here.size)
        tangent = _Tangent(self.problem, model, damping, self.terms.plain)
        known = known._replace(duals=[*known.duals[:-1], jnp.zeros_like(here)])
        problem = Composite(self.problem.posterior, tangent)
        method, state = started(problem, problem.point(here), known)
        run, left = minimised(method, state, model, guidance, usual)

        point, known = run.state.candidate, remembered(method, run.state)
        left += _STEPS_TO_COME * damping * square_norm(point - here)
        duals = known.duals[self._kept : self._kept + len(kinks.penalties)]
        slopes = jnp.concatenate([dual.ravel() for dual in duals]) if duals else None
        proposal = Proposal(point, model.jacobian(point - here), left, slopes)
        # The method's iterates do not always fall.
        falls = model.promise(proposal) > model.squares(proposal.image)
        proposal = proposal._replace(
            point=jnp.where(falls, point, here), image=falls * proposal.image
        )
        return proposal, (known, jnp.maximum(usual, jnp.where(falls, 1, 2) * run.steps))

    @property
    def _kept(self) -> int:
        """The number of the prior's terms and the bounds."""
        own, bounds, _ = self.problem.groups()
        return len(own.penalties) + len(bounds)
