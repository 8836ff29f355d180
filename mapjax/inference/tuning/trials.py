"""Residuals and degrees of freedom of trial solves under Gaussian noise, by frequency band."""

import math
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jaxtyping import Array, ArrayLike, PRNGKeyArray
from tqdm import tqdm

from ...draws import drawn, random_signs
from ...likelihoods import Gaussian
from ...likelihoods.base import likelihoods_in
from ...pairs import from_pair
from ...posterior import Posterior
from ...solvers import Solution
from ...solvers.centring import get_data
from ...transforms.axes import apply_matrix
from .bands import FrequencyBands
from .scaling import ScaleFamily, get_prior_mean
from .solution_path import TRIAL_TOL, SolutionPath, compute_distance

PERTURBATION_SIZE = 0.25
"""Relative to the residual: far above the error of a solve, and small beside the thresholds."""

MIN_RELATIVE_RESIDUAL = {np.dtype("float32"): 3e-4, np.dtype("float64"): 3e-6}
"""Relative to the size of the data. A solve cannot resolve a smaller residual."""

WINDOW_SIZE = 81
"""The number of data over which a local variance is averaged."""


class Trial(NamedTuple):
    """The fit of one solve to the whitened data. J is the derivative of the fit in the data.

    The arrays run over the bands of each likelihood in turn.

    Attributes:
        squares: The sum of the squared residuals in each band.
        dof: The degrees of freedom in each band: that part of the trace of J.
        gain: ‖J‖², in the Frobenius norm.
        concentration: The root mean square of the residual's local variance, over its mean. It is
            1 for a stationary residual.
    """

    squares: np.ndarray
    dof: np.ndarray
    gain: float
    concentration: float


class Change(NamedTuple):
    """The distances between two solutions, and between their whitened predictions."""

    in_solution: float
    in_data: float


class Probe:
    """Random signs z on the data, for Hutchinson's estimate zᵀ J z of a trace.

    Attributes:
        data: For each likelihood, the whitened data less their prediction from the prior's mean,
            with real and imaginary parts on a first axis, and NaN where a datum does not count.
        band_sizes: For each likelihood, the number of data in each band.
        data_count: The number of real data that count.
        min_residual: The least root-mean-square residual that a solve can resolve.
    """

    def __init__(self, posterior: Posterior, key: PRNGKeyArray):
        self.model = posterior.specialised(posterior.dtype)
        signs, self.directions, residuals = _draw_signs(self.model, key)
        self.is_counted = [np.asarray(z) != 0 for z in signs]
        self.data = list(map(np.where, self.is_counted, residuals, [np.nan] * len(signs)))
        self.bands = [FrequencyBands(z.shape) for z in signs]
        self.sign_spectra = self.compute_coefficients(signs)
        self.band_sizes = [
            bands.sum_by_band(z**2) for bands, z in zip(self.bands, self.sign_spectra, strict=True)
        ]
        self.data_count = int(sum(map(np.count_nonzero, self.is_counted)))
        self.data_size = math.sqrt(
            sum(np.nansum(np.square(y, dtype=float)) for y in self.data) / self.data_count
        )
        self.min_residual = self.data_size * MIN_RELATIVE_RESIDUAL[self.model.dtype]

    def compute_constant_gain(self) -> float:
        """Return the gain from a constant u to the whitened data."""
        responses, size = _compute_constant_response(self.model), math.prod(self.model.prior.shape)
        return math.sqrt(sum(np.sum(np.square(x, dtype=float)) for x in responses) / size)

    def compute_coefficients(self, arrays: list[Array]) -> list[np.ndarray]:
        """Return the cosine coefficients of one array for each likelihood."""
        parts = zip(self.bands, self.is_counted, arrays, strict=True)
        return [
            bands.compute_coefficients(is_counted * np.asarray(x)) for bands, is_counted, x in parts
        ]

    def compute_concentration(self, residuals: list[Array]) -> float:
        """Return the `concentration` of one residual for each likelihood."""
        variances = []
        for bands, is_counted, residual in zip(self.bands, self.is_counted, residuals, strict=True):
            side = round(WINDOW_SIZE ** (1 / max(len(bands.axes), 1)))
            squares, counts = (
                scipy.ndimage.uniform_filter(x, side, float, axes=bands.axes)[is_counted]
                for x in (is_counted * np.square(residual), is_counted)
            )
            variances.append(squares / counts)
        local = np.concatenate(variances)
        return math.sqrt(np.mean(local**2)) / local.mean()

    def compute_band_products(
        self, first: list[np.ndarray], second: list[np.ndarray]
    ) -> np.ndarray:
        """Return the inner product of two results of `compute_coefficients`, by band."""
        parts = zip(self.bands, first, second, strict=True)
        return np.concatenate([bands.sum_by_band(x * y) for bands, x, y in parts])


class TrialSequence:
    """The trials on a family of scales, each computed once.

    J z is a difference of two warm solves. `jax.jvp` would continue to a far smaller residual.
    """

    def __init__(self, family: ScaleFamily, probe: Probe, progress_bar: tqdm):
        self.family, self.probe = family, probe
        self.path, self.perturbed_path = SolutionPath(progress_bar), SolutionPath(progress_bar)
        self.tol = TRIAL_TOL
        self.trials: dict[int, Trial] = {}
        self.changes: dict[int, Change] = {}

    def get_trial(self, index: int) -> Trial:
        if index not in self.trials:
            self.trials[index] = self._run_trial(index)
        return self.trials[index]

    def get_change(self, index: int) -> Change:
        """Return the change from the solution at `index` to that at `index + 1`."""
        if index not in self.changes:
            known = dict(self.path.solutions)
            first, second = (
                (known[end] if end in known else self._solve_trial(end)[0]).value
                for end in (index, index + 1)
            )
            residuals = (_compute_residuals(self.probe.model, u) for u in (first, second))
            in_data = math.hypot(*map(compute_distance, *residuals))
            self.changes[index] = Change(float(compute_distance(first, second)), in_data)
        return self.changes[index]

    def compute_squares(self, index: float) -> float:
        """Return the sum of the squared residuals, at any position on the lattice."""
        return float(self._solve_trial(index)[2].sum())

    def _run_trial(self, index: int) -> Trial:
        probe, model = self.probe, self.probe.model
        solution, residuals, squares = self._solve_trial(index)
        size = PERTURBATION_SIZE * math.sqrt(squares.sum() / probe.data_count)
        if not size:
            return Trial(squares, np.zeros_like(squares), 0, 1)
        data = _perturb_data(get_data(model), probe.directions, np.asarray(size, model.dtype))
        posterior = eqx.tree_at(get_data, self.family.build_posterior(index), data)
        perturbed = self.perturbed_path.solve_at(index, posterior, self.tol, solution)
        changed = probe.compute_coefficients(_compute_residuals(model, perturbed.value))
        response = [(after - r) / size for after, r in zip(changed, residuals, strict=True)]
        dof = probe.compute_band_products(probe.sign_spectra, response)
        gain = sum(float(np.sum(x**2)) for x in response)
        concentration = probe.compute_concentration(_compute_residuals(model, solution.value))
        return Trial(squares, dof, gain, concentration)

    def _solve_trial(self, index: float) -> tuple[Solution, list[np.ndarray], np.ndarray]:
        """Return the solution, the transform of its residuals, and their squares by band."""
        while True:
            used_tol = self.tol
            solution = self.path.solve_at(index, self.family.build_posterior(index), used_tol)
            residuals = self.probe.compute_coefficients(
                _compute_residuals(self.probe.model, solution.value)
            )
            squares = self.probe.compute_band_products(residuals, residuals)
            # `tol` is relative to I, of which the residual is a small part under a weak prior.
            share = squares.sum() / max(abs(float(solution.objective)), squares.sum(), 1e-30)
            self.tol = TRIAL_TOL * max(math.sqrt(share), 0.1)
            if self.tol > used_tol / 2:
                return solution, residuals, squares


@eqx.filter_jit
def _draw_signs(model: Posterior, key: PRNGKeyArray) -> tuple[list[Array], ...]:
    """Return each likelihood's signs, the change of data that whitens to them, and residuals.

    The residuals are those of the prior's mean. The sign is zero for a datum that u cannot change,
    such as k-space outside an operator's mask.
    """
    terms, u, results = likelihoods_in(model.potential), get_prior_mean(model), []
    tangent_key, *sign_keys = jax.random.split(key, len(terms) + 1)
    tangent = drawn(jax.random.uniform, tangent_key, u.shape, model.dtype, 1, 2).astype(u.dtype)
    tangent *= 0.6 + 0.8j if model.is_complex else 1
    residuals, derivatives = jax.jvp(lambda v: _compute_residuals(model, v), (u,), (tangent,))
    for term, sign_key, derivative in zip(terms, sign_keys, derivatives, strict=True):
        signs = random_signs(sign_key, derivative.shape, derivative.dtype)
        signs *= (derivative != 0) | jnp.all(derivative == 0)
        results.append((signs, _colour_noise(term, signs)))  # type: ignore[arg-type]
    return *map(list, zip(*results, strict=True)), residuals


@eqx.filter_jit
def _compute_constant_response(model: Posterior) -> list[Array]:
    u = get_prior_mean(model)
    return jax.jvp(lambda v: _compute_residuals(model, v), (u,), (jnp.ones_like(u),))[1]


def _colour_noise(term: Gaussian, white: Array) -> Array:
    """Give `white`, with real and imaginary parts on a first axis, the covariance of `term`."""
    if term.root is not None:
        parts = apply_matrix(term.root, white.reshape(len(white), -1), 1).reshape(white.shape)
    else:
        parts = jnp.where(white == 0, 0, term.std * white)  # type: ignore[operator]
    return from_pair(parts) if len(parts) == 2 else parts[0]


@eqx.filter_jit
def _perturb_data(data: list[Array], directions: list[Array], size: ArrayLike) -> list[Array]:
    return [y + size * direction for y, direction in zip(data, directions, strict=True)]


@eqx.filter_jit
def _compute_residuals(model: Posterior, u: Array) -> list[Array]:
    """Return each likelihood's whitened residual, with real and imaginary parts on a first axis."""
    terms = likelihoods_in(model.potential)
    return [term.errors(u).reshape(-1, *term.data.shape) for term in terms]  # type: ignore[union-attr]
