"""SCICO's ADMM for total variation with non-negativity. It runs in an environment of its own.

It reads a pickled `Problem`, and prints the seconds and steps to the accuracy. Each step is
compiled as one function, and the linear subproblem uses real FFTs. SCICO's own subproblem solvers
use complex FFTs for a blur, and an extra projection and two back-projections per step for CT.
"""

import pickle
import sys
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scico import functional, linop
from scico.optimize.admm import ADMM, SubproblemSolver

from .problem import Blurring
from .sparse_operators import SparseProjector, build_astra_matrix
from .timing import Callback, Peer, time_peer

# The penalties on the differences and on the bound with the fewest steps in a sweep.
DEBLURRING_PENALTIES = 0.0175, 0.05
CT_PENALTIES = 900.0, 270.0
RELAXATION = 1.8


class Problem(NamedTuple):
    """Minimise ½ ‖A u − data‖² + weight TV(u) over u ≥ 0. Either `psf` or `angles` defines A."""

    data: np.ndarray
    psf: np.ndarray | None
    angles: np.ndarray | None
    weight: float
    minimiser: np.ndarray


class InteriorVariation(functional.Functional):
    """The ℓ²,¹ norm of circular differences, except those across the edges of the image."""

    has_eval, has_prox = False, True

    def __init__(self, shape: tuple[int, int], weight: float):
        self.weight, self.mask = weight, np.ones((2, *shape), np.float32)
        self.mask[0, -1], self.mask[1, :, -1] = 0, 0

    def prox(self, v: jax.Array, lam: float = 1.0, **_: object) -> jax.Array:
        return functional.L21Norm().prox(self.mask * v, lam * self.weight) + (1 - self.mask) * v


class FourierSolver(SubproblemSolver):
    """Solves the subproblem exactly, from Aᵀ data and the eigenvalues of a circulant AᵀA."""

    lhs_product: jax.Array | None = None

    def __init__(self, adjoint_data: np.ndarray, normal_eigenvalues: np.ndarray):
        self.adjoint_data, self.normal_eigenvalues = adjoint_data, normal_eigenvalues

    def internal_init(self, admm: ADMM) -> None:
        super().internal_init(admm)
        laplacian = sum(
            4 * np.sin(np.pi * f) ** 2 for f in get_frequencies(self.adjoint_data.shape)
        )
        eigenvalues = self.normal_eigenvalues + admm.rho_list[0] * laplacian + admm.rho_list[1]
        self.inverse_eigenvalues = np.float32(1 / eigenvalues)

    def compute_rhs(self) -> jax.Array:
        terms = zip(
            self.admm.rho_list, self.admm.C_list, self.admm.z_list, self.admm.u_list, strict=True
        )
        return self.adjoint_data + sum(rho * C.adj(z - u) for rho, C, z, u in terms)

    def apply_inverse(self, image: jax.Array) -> jax.Array:
        return jnp.fft.irfft2(jnp.fft.rfft2(image) * self.inverse_eigenvalues)

    def solve(self, x0: jax.Array) -> jax.Array:
        return self.apply_inverse(self.compute_rhs())


class PreconditionedSolver(FourierSolver):
    """Takes one step of CG from the last iterate, with a circulant approximation of AᵀA.

    `lhs_product` is the subproblem's matrix times that iterate, so a step applies AᵀA once.
    """

    def __init__(self, projector: SparseProjector, problem: Problem):
        shape = problem.minimiser.shape
        radii = np.maximum(np.hypot(*get_frequencies(shape)), 1 / (np.pi * shape[0]))
        adjoint_data = projector.back_project(problem.data).reshape(shape)
        super().__init__(adjoint_data, len(problem.angles) / (np.pi * radii))
        self.projector, self.lhs_product = projector, jnp.zeros(shape)

    def apply_normal(self, image: jax.Array) -> np.ndarray:
        sinogram = self.projector.project(np.asarray(image))
        return self.projector.back_project(sinogram).reshape(image.shape)

    def solve(self, x0: jax.Array) -> jax.Array:
        residual = self.compute_rhs() - self.lhs_product
        direction = self.apply_inverse(residual)
        terms = zip(self.admm.rho_list, self.admm.C_list, strict=True)
        product = jax.pure_callback(self.apply_normal, direction, direction)
        product += sum(rho * C.adj(C(direction)) for rho, C in terms)
        step_size = jnp.vdot(residual, direction) / jnp.vdot(direction, product)
        self.lhs_product += step_size * product
        return x0 + step_size * direction


def get_frequencies(shape: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
    return np.fft.fftfreq(shape[0])[:, None], np.fft.rfftfreq(shape[1])


def build_peer(
    problem: Problem, subproblem: FourierSolver, start: np.ndarray, penalties: tuple[float, float]
) -> Peer:
    admm = ADMM(
        f=None,  # The misfit is in `subproblem`.
        g_list=[InteriorVariation(start.shape, problem.weight), functional.NonNegativeIndicator()],
        C_list=[linop.FiniteDifference(start.shape, circular=True), linop.Identity(start.shape)],
        rho_list=list(penalties),
        alpha=RELAXATION,
        x0=jnp.asarray(start),
        subproblem_solver=subproblem,
    )
    initial_state = admm.x, admm.z_list, admm.u_list, subproblem.lhs_product

    @jax.jit
    def take_step(state: tuple) -> tuple:
        admm.x, admm.z_list, admm.u_list, subproblem.lhs_product = state
        admm.step()
        return admm.x, admm.z_list, admm.u_list, subproblem.lhs_product

    def run_admm(step_count: int, callback: Callback | None) -> jax.Array:
        state = initial_state
        for _ in range(step_count):
            _, (_, feasible_iterate), *_ = state = take_step(state)
            if callback:
                callback(feasible_iterate)
        return feasible_iterate

    return run_admm


def main(path: str, *penalties: str) -> None:
    """Time the problem in `path`, with the default `penalties` unless two are given."""
    problem = Problem(*pickle.loads(Path(path).read_bytes()))
    shape = problem.minimiser.shape
    if problem.psf is not None:
        blurring = Blurring(problem.psf.astype(np.float64), shape, "periodic")
        forward, start, defaults = blurring, problem.data, DEBLURRING_PENALTIES
        adjoint_data = np.float32(blurring.adjoint(problem.data))
        subproblem = FourierSolver(adjoint_data, blurring.normal_eigenvalues)
    else:  # SCICO's own projector has another model of a cell.
        matrix = build_astra_matrix(shape[0], problem.angles)
        forward, start, defaults = matrix.dot, np.zeros(shape, np.float32), CT_PENALTIES
        subproblem = PreconditionedSolver(SparseProjector(matrix), problem)

    def compute_objective(u: jax.Array) -> float:
        u = np.asarray(u, float)
        differences = [np.diff(u, axis=axis, append=np.take(u, [-1], axis)) for axis in (0, 1)]
        residual = forward(u.ravel()).ravel() - problem.data.ravel()
        return np.sum(residual**2) / 2 + problem.weight * np.sum(np.hypot(*differences))

    minimum = compute_objective(problem.minimiser)
    peer = build_peer(problem, subproblem, start, tuple(map(float, penalties)) or defaults)
    print(*time_peer(peer, lambda u: compute_objective(u) / minimum - 1))


if __name__ == "__main__":
    main(*sys.argv[1:])
