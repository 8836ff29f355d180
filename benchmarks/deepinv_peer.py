"""DeepInverse's FISTA. Its wavelet prior is not orthonormal, so the transform is written here."""

import functools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import deepinv
import numpy as np
import pywt
import torch
from torch.nn import functional

from .problem import Deblurring

torch.backends.cudnn.allow_tf32 = False  # Its rounding is far coarser than float32's.
torch.backends.cudnn.benchmark = True

Map = Callable[[torch.Tensor], torch.Tensor]


@functools.cache
def _filters(dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    taps = np.array([pywt.Wavelet("db4").rec_lo, pywt.Wavelet("db4").rec_hi])
    return torch.tensor(np.einsum("ai,bj->abij", taps, taps).reshape(4, 1, 8, 8)).to(device, dtype)


def _wrapped(x: torch.Tensor, margin: int) -> torch.Tensor:
    if x.shape[-1] < margin:  # Circular padding wraps once at most.
        index = torch.arange(-margin, x.shape[-1] + margin, device=x.device) % x.shape[-1]
        return x[..., index, :][..., index]
    return functional.pad(x, (margin,) * 4, "circular")


def analyse(x: torch.Tensor) -> torch.Tensor:
    n = x.shape[-1] // 2
    if n == 0:
        return x
    filters = _filters(x.dtype, x.device)
    low, *details = functional.conv2d(_wrapped(x, 3), filters, stride=2).split(1, 1)
    return torch.cat([torch.cat([analyse(low), details[0]], -1), torch.cat(details[1:], -1)], -2)


def synthesise(c: torch.Tensor) -> torch.Tensor:
    n = c.shape[-1] // 2
    if n == 0:
        return c
    bands = [synthesise(c[..., :n, :n]), c[..., :n, n:], c[..., n:, :n], c[..., n:, n:]]
    return functional.conv_transpose2d(
        _wrapped(torch.cat(bands, 1), 2), _filters(c.dtype, c.device), stride=2, padding=7
    )


def objective(problem: Deblurring, device: str) -> Callable[[Any], float]:
    """The objective at given coefficients, in float64."""
    gains = torch.tensor(problem.blurring(np.float64).gains, device=device)
    data = torch.tensor(problem.data, device=device)

    def at(c: Any) -> float:
        c = torch.as_tensor(c).to(device, torch.float64).reshape(1, 1, *problem.shape)
        residual = torch.fft.irfft2(torch.fft.rfft2(synthesise(c)) * gains) - data
        return float(residual.square().sum() / 2 + problem.weight * c.abs().sum())

    return at


class Lasso(NamedTuple):
    """Minimise ½ ‖forward(c) − data‖² + weight ‖c‖₁."""

    forward: Map
    adjoint: Map
    data: torch.Tensor
    weight: float
    step: float

    @torch.no_grad()
    def __call__(self, steps: int, callback: Callable[[Any], None]) -> float:
        """Take so many steps, show each to the callback, and wait for the last."""
        # By default a step applies two more operators: `L2` back-projects the data again, and the
        # iterator evaluates the objective.
        fidelity = deepinv.optim.DataFidelity()
        fidelity.d = deepinv.optim.L2Distance()
        model = deepinv.optim.optim_builder(
            deepinv.optim.optim_iterators.FISTAIteration(has_cost=False),
            prior=deepinv.optim.L1Prior(),
            data_fidelity=fidelity,
            params_algo={"stepsize": self.step, "lambda": self.weight, "a": 3},
            max_iter=steps,
            early_stop=False,
        )
        model.fixed_point.iterator.register_forward_hook(lambda _, __, out: callback(out["est"][0]))
        physics = deepinv.physics.LinearPhysics(
            lambda c, **_: self.forward(c), lambda y, **_: self.adjoint(y)
        )
        # The default start, the back-projection, is out of scale unless the step is 1.
        start = self.step * self.adjoint(self.data)
        return float(model(self.data, physics, init=(start, start)).sum())

    def graphed(self) -> "Lasso":
        """With each operator as one CUDA graph, so that Python does not launch its kernels."""
        forward = _graphed(self.forward, self.adjoint(self.data))
        return self._replace(forward=forward, adjoint=_graphed(self.adjoint, self.data))


def _graphed(function: Map, example: torch.Tensor) -> Map:
    argument, graph = example.clone(), torch.cuda.CUDAGraph()
    function(argument)  # Plans and algorithms cannot be chosen during a capture.
    with torch.cuda.graph(graph):
        result = function(argument)

    @functools.wraps(function)  # This also keeps alive the arrays that the graph reads.
    def replay(x: torch.Tensor) -> torch.Tensor:
        argument.copy_(x)
        graph.replay()
        return result.clone()

    return replay


def _as_batch(image: np.ndarray, device: str) -> torch.Tensor:
    return torch.tensor(image).float()[None, None].to(device)


def fista(problem: Deblurring, device: str) -> Lasso:
    """Deblurring, with DeepInverse's own blur."""
    psf = _as_batch(problem.psf, device)
    blur = deepinv.physics.BlurFFT((1, *problem.shape), psf, device=device)
    return Lasso(
        lambda c: blur.A(synthesise(c)),
        lambda y: analyse(blur.A_adjoint(y)),
        _as_batch(problem.data, device),
        problem.weight,
        step=1.0,
    )


def tomography(sinogram: np.ndarray, angles: np.ndarray, weight: float, device: str) -> Lasso:
    """CT on as many unit cells a side as there are detectors.

    DeepInverse's `Tomography` rotates the image, which gives another objective. A sparse matrix
    gives the same one.
    """
    n, data = sinogram.shape[1], _as_batch(sinogram, device)
    matrix = _joseph(n, torch.tensor(angles, device=device))
    there, back = _compressed(matrix), _compressed(matrix.t())
    u = torch.ones(n * n, device=device)
    for _ in range(20):  # The power method.
        u = back @ (there @ (u / u.norm()))
    return Lasso(
        lambda c: (there @ synthesise(c).ravel()).reshape(data.shape),
        lambda y: analyse((back @ y.ravel()).reshape(1, 1, n, n)),
        data,
        weight,
        step=1 / float(u.norm()),
    )


def _joseph(n: int, angles: torch.Tensor) -> torch.Tensor:
    """Each ray crosses every row or every column, and takes from the two nearest cells of each."""
    index, middle = torch.arange(n, device=angles.device), (n - 1) / 2
    offset, line = index[:, None, None] - middle, index[:, None]
    places, values = [], []
    for view, (cos, sin) in enumerate(zip(angles.cos(), angles.sin(), strict=True)):
        by_rows = abs(cos) >= abs(sin)
        along, across = (cos, -sin) if by_rows else (-sin, cos)
        crossing = (offset - across * (line - middle).double()) / along + middle
        near = crossing.floor().long() + index[:2]
        cell = line * n + near if by_rows else near * n + line
        ray, inside = (view * n + index[:, None, None]).expand_as(cell), (near >= 0) & (near < n)
        places.append(torch.stack([ray[inside], cell[inside]]))
        values.append(((1 - abs(near - crossing)) / abs(along))[inside].float())
    shape = len(angles) * n, n * n
    return torch.sparse_coo_tensor(
        torch.cat(places, 1), torch.cat(values), shape, check_invariants=True
    )


def _compressed(matrix: torch.Tensor) -> torch.Tensor:
    """By rows, and with 32-bit indices, since a product is as slow as the matrix is large."""
    with warnings.catch_warnings(action="ignore"):  # PyTorch warns that the format is in beta.
        rows = matrix.coalesce().to_sparse_csr()
        indices = rows.crow_indices().int(), rows.col_indices().int()
        return torch.sparse_csr_tensor(*indices, rows.values(), rows.shape)
