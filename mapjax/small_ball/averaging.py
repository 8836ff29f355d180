"""The mean of many weights, from their logarithms, in constant memory."""

import abc
import math
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray, Scalar

from .. import device
from ..sharding import dealt, devices_of, evenly
from .estimate import Estimate
from .looping import AbstractLoop

STD_ERROR = 0.01  # What sampling aims for by default.
LEAST_ESS = 100


class Tally(NamedTuple):
    """Running sums of the weights exp(log w − shift).

    Each trial has one weight for a mass, or two for a ratio. These are its arms.
    """

    trials: Scalar
    shift: Float[Array, " arms"]
    sums: Float[Array, " arms"]
    products: Float[Array, "arms arms"]

    @staticmethod
    def empty(arms: int, dtype: DTypeLike) -> "Tally":
        zeros = jnp.zeros(arms, dtype)
        return Tally(jnp.int32(0), zeros + jnp.finfo(dtype).min, zeros, jnp.outer(zeros, zeros))

    def add(self, log_weights: Float[Array, "trials arms"]) -> "Tally":
        """The sums with these trials too."""
        shift = lax.stop_gradient(jnp.maximum(self.shift, jnp.max(log_weights, 0)))
        old, new = jnp.exp(self.shift - shift), jnp.exp(log_weights - shift)
        products = jnp.outer(old, old) * self.products + jnp.sum(new[:, None] * new[..., None], 0)
        return Tally(self.trials + len(new), shift, old * self.sums + jnp.sum(new, 0), products)

    @property
    def value(self) -> Scalar:
        """The log-mean of the first arm, less that of any second."""
        logs = jnp.log(self.sums / self.trials)
        return (self.shift[0] - jnp.sum(self.shift[1:])) + (logs[0] - jnp.sum(logs[1:]))

    @property
    def ess(self) -> Scalar:
        """The effective number of trials in the worse arm."""
        return jnp.nan_to_num(jnp.min(self.sums**2 / self.products.diagonal()))

    def is_even(self, share: float) -> Bool[Array, ""]:
        """Whether enough trials count, or this share of them, for their spread to be trusted."""
        return (self.ess >= jnp.minimum(LEAST_ESS, share * self.trials)) & (self.trials > 0)

    @property
    def std_error(self) -> Scalar:
        """By the delta method, widened as Student's t is for few trials."""
        signs = jnp.array([1, -1][: len(self.sums)], self.sums.dtype)
        second = self.trials * jnp.sum(
            jnp.outer(signs / self.sums, signs / self.sums) * self.products
        )
        variance = jnp.maximum(second - jnp.sum(signs) ** 2, 8 * jnp.finfo(second.dtype).eps)
        return jnp.where(self.ess > 0, jnp.sqrt(variance / (self.trials - 3)), jnp.inf)

    def estimate(
        self, magnitude: ArrayLike, reliable: Bool[Array, ""], truncated: Array
    ) -> Estimate:
        """With rounding in its error. `magnitude` is the size of what was rounded."""
        value = self.value
        largest = jnp.max(jnp.where(self.sums > 0, abs(self.shift), 0))
        rounding = 4 * jnp.finfo(value.dtype).eps * (1 + magnitude + largest)
        error = jnp.hypot(self.std_error, rounding)
        return Estimate(value, error, self.ess, reliable & jnp.isfinite(value), truncated)


class AbstractAverage(AbstractLoop[Tally]):
    """Rounds of so many `trials`, each with `size` entries. Memory grows with neither count."""

    activity = "sampling"
    key: eqx.AbstractVar[PRNGKeyArray]
    size: eqx.AbstractVar[int]
    trials: eqx.AbstractVar[int]
    most: eqx.AbstractVar[int | None]
    """The trials after which more rounds are unusual. None asks for one round."""

    @abc.abstractmethod
    def trial(self, key: PRNGKeyArray) -> Float[Array, " arms"]:
        """The log-weight of each arm."""

    @abc.abstractmethod
    def has_enough(self, tally: Tally) -> Bool[Array, ""]:
        """Whether to stop after this round."""

    @abc.abstractmethod
    def estimate(self, tally: Tally) -> Estimate:
        """The result."""

    def start(self) -> Tally:
        """The tally of no trials."""
        like = jax.eval_shape(lambda key: self.trial(key), self.key)
        return Tally.empty(len(like), like.dtype)

    def step(self, state: Tally) -> Tally:
        keys = jax.random.split(jax.random.fold_in(self.key, state.trials), self._batching[1])
        return state.add(jax.vmap(lambda key: self.trial(key))(dealt(keys)))

    def unfinished(self, state: Tally) -> Bool[Array, ""]:
        in_round = (state.trials == 0) | (state.trials % math.prod(self._batching) != 0)
        return in_round if self.most is None else in_round | ~self.has_enough(state)

    def share(self, state: Tally) -> Scalar:
        if self.most is None:
            return state.trials / self.trials
        return jnp.fmax(state.trials / self.most, (STD_ERROR / state.std_error) ** 2)

    def reversible(self, rounds: int) -> Tally:
        """The last tally in a form that reverse mode can take, which needs a limit on `rounds`."""
        add_batch = jax.checkpoint(lambda _, tally: self.step(tally))

        def add_round(tally: Tally) -> Tally:
            return lax.fori_loop(0, self._batching[0], add_batch, tally)

        @jax.checkpoint
        def add_if_due(_: Array, tally: Tally) -> Tally:
            return lax.cond(self.unfinished(tally), add_round, lambda tally: tally, tally)

        return lax.fori_loop(0, 1 if self.most is None else rounds, add_if_due, self.start())

    @property
    def _batching(self) -> tuple[int, int]:
        """The steps of a round, and the trials of a step."""
        entries = 2**25 if device.is_accelerated() else 2**17
        steps = math.ceil(self.trials / (max(1, entries // self.size) * devices_of(self.key)))
        return steps, evenly(math.ceil(self.trials / steps), self.key)
