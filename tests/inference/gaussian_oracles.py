"""Linear Gaussian problems with their dense matrices, and what NumPy and SciPy make of those."""

import dataclasses

import numpy as np
import scipy.linalg
import scipy.optimize

import mapjax as mj

from ..oracles import blur, matern, matrix_of, noise

SMOOTHNESS, LENGTH, STD, MEAN, NOISE = 1.5, 0.12, 2.0, 3.0, 0.1
PSF = np.asarray(mj.operators.gaussian_psf(1.0), float)


@dataclasses.dataclass
class Case:
    """Data from a field of the Matérn prior above. `matrix` has the rows that `mask` keeps."""

    grid: mj.Grid
    boundary: str
    operator: mj.operators.AbstractOperator
    matrix: np.ndarray
    mask: np.ndarray | None = None
    seed: int = 0

    def __post_init__(self):
        root = np.linalg.cholesky(self.covariance(LENGTH, STD))
        self.truth = MEAN + root @ noise(self.grid.size, self.seed)
        self.seen = self.matrix @ self.truth + NOISE * noise(len(self.matrix), self.seed + 1)
        self.data = np.full(self.operator.output_shape, np.nan)
        self.data[np.ones(self.data.shape, bool) if self.mask is None else self.mask] = self.seen

    def covariance(self, length, std):
        images = 2 if self.boundary == "periodic" else 1
        return matern(self.grid, SMOOTHNESS, length, std, self.boundary, images)

    def drawn(self, seed):
        return dataclasses.replace(self, seed=seed)

    def posterior(self, length=LENGTH, std=STD, mean=MEAN, level=NOISE):
        prior = mj.priors.Matern(self.grid, SMOOTHNESS, length, std, mean, self.boundary)
        likelihood = mj.likelihoods.Gaussian(self.operator, self.data, level, mask=self.mask)
        return mj.Posterior(prior, likelihood)

    def log_evidence(self, length=LENGTH, std=STD, mean=MEAN, level=NOISE):
        mean = np.broadcast_to(mean, self.grid.shape).ravel()
        signal = self.matrix @ self.covariance(length, std) @ self.matrix.T
        return log_density(self.seen - self.matrix @ mean, signal, level)

    def log_evidence_of(self, posterior):
        prior = posterior.prior
        parameters = prior.length, prior.std, prior.mean, posterior.potential.std
        return self.log_evidence(*(np.asarray(x, float) for x in parameters))

    def posterior_covariance(self):
        return conditioned(self.covariance(LENGTH, STD), self.matrix, NOISE)


def points(shape, count, boundary="free", seed=0):
    grid = mj.Grid(shape)
    locations = np.random.default_rng(seed).random((count, grid.ndim)) * grid.extent
    operator = mj.operators.Points(grid, locations)
    cells, weights = map(np.asarray, operator.as_stencil())
    matrix = np.zeros((count, *grid.shape))
    np.add.at(matrix, (np.arange(count), *np.moveaxis(cells, -1, 0)), weights)
    return Case(grid, boundary, operator, matrix.reshape(count, -1), seed=seed)


def blurred(shape, boundary, edges="reflect", mask=None, psf=PSF):
    grid = mj.Grid(shape)
    matrix = matrix_of(lambda u: blur(u, psf, edges), shape)
    matrix = matrix if mask is None else matrix[mask.ravel()]
    return Case(grid, boundary, mj.operators.Blur(grid, psf, edges), matrix, mask)


def holed(shape):
    """A tenth of the pixels are missing, and so is a corner."""
    mask = np.random.default_rng(0).random(shape) > 0.1
    mask[tuple(slice(n // 3) for n in shape)] = False
    return mask


def log_density(residual, signal, level):
    root = np.linalg.cholesky(signal + np.diag(level**2 * np.ones(len(signal))))
    white = scipy.linalg.solve_triangular(root, residual, lower=True)
    return -white @ white / 2 - np.log(root.diagonal() * np.sqrt(2 * np.pi)).sum()


def conditioned(covariance, matrix, level):
    cross = matrix @ covariance
    gram = cross @ matrix.T + np.diag(level**2 * np.ones(len(matrix)))
    return covariance - cross.T @ scipy.linalg.solve(gram, cross, assume_a="pos")


def greatest(function, start):
    """The maximum that a search without derivatives finds from `start`."""
    options = {"initial_tr_radius": 0.3, "final_tr_radius": 1e-3}
    return -scipy.optimize.minimize(
        lambda x: -function(x), start, method="COBYQA", options=options
    ).fun
