"""The free parameters of a Gaussian model, as one vector."""

import dataclasses
from collections.abc import Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ...inputs import cast, one_of
from ...likelihoods import Gaussian, WhiteNoise
from ...likelihoods.base import Potential, Sum, terms_of
from ...posterior import Posterior
from ...priors import AbstractPrior, Matern

_NAMES = ("std", "scale", "length", "mean", "trend", "noise", "nugget")

# The field that sets the size of a prior's draws, and the power of that size which it holds.
_SIZE_FIELDS = {"std": 1, "scale": 1, "root": 1, "variances": 2}


class Groups(NamedTuple):
    """The parts of the vector. One that is not free is empty."""

    size: Any
    """The logarithm of a factor on the prior's draws."""
    length: Any
    """The logarithms of the lengths."""
    noise: Any
    """For each noisy likelihood, the logarithm of a factor on its noise, or of its nugget."""
    mean: Any
    """What is added to the mean: a constant, then a slope for each axis."""


@dataclasses.dataclass(frozen=True)
class Layout:
    """How many parameters each group has, and which terms of the potential have noise to tune."""

    counts: Groups
    noisy: tuple[int, ...]
    nugget: bool

    @staticmethod
    def of(posterior: Posterior, free: Sequence[str] | None) -> "Layout":
        """The layout for these names, once the model is known to have them."""
        prior, terms = posterior.prior, terms_of(posterior.potential)
        if free is None:
            offered = {
                "std": True,
                "length": isinstance(prior, Matern),
                "mean": not prior.mean.ndim,
            }
            free = [name for name, has in offered.items() if has]
        for name in free:
            one_of(name, "free", _NAMES)
        noisy = tuple(
            index
            for index, term in enumerate(terms)
            if ("noise" in free and isinstance(term, Gaussian | WhiteNoise))
            or ("nugget" in free and isinstance(term, Gaussian) and term.root is None)
        )
        scales = "std" in free or "scale" in free
        kind = f"a {type(prior).__name__} prior"
        for name, possible, reason in (
            ("std", not scales or _size_field(prior), f"{kind} has no `std` or `scale`"),
            ("length", "length" not in free or isinstance(prior, Matern), f"{kind} has none"),
            ("trend", "trend" not in free or _coordinates(prior), f"{kind} has no coordinates"),
            ("noise", "noise" not in free or noisy, "no likelihood has Gaussian noise"),
            ("nugget", "nugget" not in free or noisy, "no `Gaussian` likelihood has a `std`"),
            ("nugget", not {"noise", "nugget"} <= set(free), 'it cannot be told from "noise"'),
        ):
            if not possible:
                raise ValueError(f'`free` has "{name}", but {reason}.')
        means = 1 + len(_coordinates(prior)) if "trend" in free else int("mean" in free)
        lengths = prior.length.size if "length" in free else 0  # type: ignore[attr-defined]
        return Layout(Groups(int(scales), lengths, len(noisy), means), noisy, "nugget" in free)

    def split(self, vector: Any) -> Groups:
        """The groups of a vector. Those of a NumPy array are views of it."""
        ends = np.cumsum(self.counts)
        return Groups(
            *(vector[end - count : end] for end, count in zip(ends, self.counts, strict=True))
        )

    def patterns(self, prior: AbstractPrior) -> Float[Array, "k *shape"]:
        """What each parameter of the mean multiplies."""
        axes = _coordinates(prior)[: max(self.counts.mean - 1, 0)]
        patterns = [jnp.ones((), prior.mean.dtype), *axes][: self.counts.mean]
        shape = (len(patterns), *prior.shape)
        stacked = [jnp.broadcast_to(x, prior.shape).astype(prior.mean.dtype) for x in patterns]
        return jnp.array(stacked, prior.mean.dtype).reshape(shape)

    def prior_at[Prior: AbstractPrior](self, prior: Prior, vector: Array) -> Prior:
        """The prior with these parameters. Its padding is left as it is."""
        size, length, _, mean = self.split(vector)
        changes = {}
        if size.size:
            name = _size_field(prior)
            changes[name] = getattr(prior, name) * jnp.exp(_SIZE_FIELDS[name] * size[0])
        if length.size:
            changes["length"] = jnp.exp(length).reshape(prior.length.shape)  # type: ignore[attr-defined]
        if mean.size:
            slopes = zip(mean[1:], _coordinates(prior), strict=False)
            changes["mean"] = prior.mean + mean[0] + sum(b * x.astype(b.dtype) for b, x in slopes)
        if changes.get("mean", prior.mean).ndim:
            changes["mean"] = jnp.broadcast_to(changes.get("mean", prior.mean), prior.shape)
        return eqx.tree_at(
            lambda p: [getattr(p, name) for name in changes], prior, [*changes.values()]
        )

    def inflations(self, stds: Sequence[Array | None], vector: Array) -> list[Array]:
        """The factor on the noise of each term, which has one of these levels."""
        factors = [jnp.ones((), vector.dtype)] * len(stds)
        for index, value in zip(self.noisy, self.split(vector).noise, strict=True):
            factors[index] = jnp.exp(value)
            if self.nugget:
                factors[index] = jnp.hypot(1, factors[index] / stds[index])  # type: ignore[operator]
        return factors

    def levels(self, potential: Potential) -> list[Array | None]:
        """The `stds` that `inflations` takes. What a mask hides may be NaN, so it is replaced."""
        terms: Any = terms_of(potential)
        return [
            jnp.where(terms[index].std > 0, terms[index].std, 1)
            if self.nugget and index in self.noisy
            else None
            for index in range(len(terms))
        ]

    def padded[Prior: AbstractPrior](self, prior: Prior, vector: np.ndarray) -> Prior:
        """The prior with these lengths, and a padding that suits them."""
        if not (self.counts.length and isinstance(prior, Matern)):
            return prior
        length = np.exp(self.split(vector).length).reshape(prior.length.shape)
        return prior.with_length(np.minimum(length, prior.length_range()[1]))  # type: ignore[return-value]

    def posterior_at(self, posterior: Posterior, vector: np.ndarray) -> Posterior:
        """The posterior with these parameters."""
        at: Any = cast(vector, posterior.dtype)
        terms = list(terms_of(posterior.potential))
        prior = _prior_at(self, cast(posterior.prior, at.dtype), at)
        factors = self.inflations(self.levels(posterior.potential), at)
        for index in self.noisy:
            name = "root" if getattr(terms[index], "root", None) is not None else "std"
            level = getattr(terms[index], name) * factors[index]
            terms[index] = eqx.tree_at(attrgetter(name), terms[index], level)
        potential = Sum(tuple(terms)) if isinstance(posterior.potential, Sum) else terms[0]
        return Posterior(self.padded(prior, vector), potential, posterior.bounds)


_prior_at = eqx.filter_jit(Layout.prior_at)


def _size_field(prior: AbstractPrior) -> str:
    return next((name for name in _SIZE_FIELDS if getattr(prior, name, None) is not None), "")


def _coordinates(prior: Any) -> list[Any]:
    """Those that vary, about the middle of the domain, so that map coordinates cancel nothing."""
    if hasattr(prior, "times"):
        return [prior.times - (prior.times[0] + prior.times[-1]) / 2]
    axes = (
        np.meshgrid(*prior.grid.axes, indexing="ij", sparse=True) if hasattr(prior, "grid") else []
    )
    return [axis - axis.mean() for axis in axes if axis.size > 1]
