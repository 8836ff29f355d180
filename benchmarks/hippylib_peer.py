"""hIPPYlib's Newton–CG for Darcy flow, with linear elements. It runs in an environment of its own.

It reads a problem from an .npz file. It prints the seconds and steps that its faster setting needs
to come within 1e-5 of its own minimum, and saves its estimate at the centres of the cells.
"""

import sys
import time
import types

import dolfin
import hippylib
import numpy as np

dolfin.set_log_active(False)
dolfin.parameters["form_compiler"]["cpp_optimize_flags"] = "-O3 -march=native"
problem = np.load(sys.argv[1])
side, accuracy = int(problem["side"]), float(problem["accuracy"])
space = dolfin.FunctionSpace(dolfin.UnitSquareMesh(side, side), "Lagrange", 1)


def weak_form(p, u, test):
    flow = dolfin.exp(u) * dolfin.inner(dolfin.grad(p), dolfin.grad(test))
    return (flow - dolfin.Constant(float(problem["source"])) * test) * dolfin.dx(degree=1)


def build_cholesky_solver() -> dolfin.PETScLUSolver:
    """CHOLMOD is faster here than the default UMFPACK, PETSc's own LU and MUMPS."""
    solver = hippylib.PETScLUSolver(space.mesh().mpi_comm(), "petsc")
    solver.ksp().getPC().setType("cholesky")
    solver.ksp().getPC().setFactorSolverType("cholmod")
    return solver


class SymmetricProblem(hippylib.PDEVariationalProblem):
    """The adjoint and incremental solves reuse the factorisation of the last forward solve."""

    def __init__(self, *arguments: object):
        super().__init__(*arguments, is_fwd_linear=True)
        self.solver = build_cholesky_solver()
        self.solver_fwd_inc = self.solver_adj_inc = types.SimpleNamespace(
            set_operator=lambda _: None, solve=self.solver.solve
        )

    def solveAdj(self, adj: dolfin.Vector, x: list, adj_rhs: dolfin.Vector) -> None:  # noqa: N802
        self.solver.solve(adj, adj_rhs)


wall = dolfin.DirichletBC(space, 0, "on_boundary")
equation = SymmetricProblem([space] * 3, weak_form, wall, wall)
# Its correlation length is twice ours. Factorising the prior is faster than its default multigrid.
weights = hippylib.BiLaplacianComputeCoefficients(1.0, 2 * float(problem["length"]), 2)
prior = hippylib.BiLaplacianPrior(space, *weights)
prior.Asolver = prior.Rsolver.Asolver = build_cholesky_solver()
prior.Msolver = prior.R.Msolver = build_cholesky_solver()
prior.Asolver.set_operator(prior.A)
prior.Msolver.set_operator(prior.M)
misfit = hippylib.DiscreteStateObservation(
    hippylib.assemblePointwiseObservation(space, problem["locations"])
)
misfit.d.set_local(problem["data"].astype(float))
misfit.noise_variance = float(problem["std"]) ** 2
model = hippylib.Model(equation, prior, misfit)


def history(gauss_newton_steps: int, most_steps: int = 50) -> tuple[np.ndarray, dolfin.Vector]:
    """The time and the objective after each step, and the last estimate."""
    marks, paused = [], 0.0

    def record(_: int, x: list) -> None:
        nonlocal paused
        now = time.perf_counter()
        marks.append((now - began - paused, model.cost(x)[0]))
        paused += time.perf_counter() - now

    options = hippylib.ReducedSpaceNewtonCG_ParameterList()
    options["GN_iter"], options["max_iter"], options["print_level"] = (
        gauss_newton_steps,
        most_steps,
        -1,
    )
    options["gdm_tolerance"] = 1e-5
    x = [
        model.generate_vector(hippylib.STATE),
        prior.mean.copy(),
        model.generate_vector(hippylib.ADJOINT),
    ]
    began = time.perf_counter()
    x = hippylib.ReducedSpaceNewtonCG(model, options, record).solve(x)
    return np.array(marks), x[hippylib.PARAMETER]


history(1, 2)  # This compiles its forms.
runs = [history(steps) for steps in (5, 50)]
goal = (1 + accuracy) * min(marks[:, 1].min() for marks, _ in runs)
print(*min((t, k + 1) for marks, _ in runs for k, (t, cost) in enumerate(marks) if cost <= goal))
corners = dolfin.Function(space, runs[0][1]).compute_vertex_values().reshape(side + 1, -1).T
np.save(sys.argv[2], (corners[1:, 1:] + corners[:-1, :-1]) / 2)
