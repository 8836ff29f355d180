"""SigPy's accelerated proximal gradient method for Besov SENSE.

SigPy's own `Sense` shifts every coil image twice per FFT, and uses NumPy's FFT on one core. The
gradient here needs no shift, because a circular convolution commutes with one, and uses every core.
"""

from collections.abc import Callable

import numpy as np
import scipy.fft
import sigpy

from .sparse_operators import SparseWavelet


def run_fista(
    kspace: np.ndarray,
    maps: np.ndarray,
    mask: np.ndarray,
    wavelet: SparseWavelet,
    weight: float,
    step_count: int,
    callback: Callable[[np.ndarray], None] | None,
) -> np.ndarray:
    """Minimise ½ ‖mask · F(maps · u) − kspace‖² + weight ‖W u‖₁, for maps of unit norm."""
    conjugate_maps, unshifted_mask = maps.conj(), scipy.fft.ifftshift(mask).astype(np.float32)
    rhs = np.sum(conjugate_maps * sigpy.ifft(mask * kspace, axes=(1, 2)), axis=0)

    def compute_gradient(image: np.ndarray) -> np.ndarray:
        spectra = scipy.fft.fft2(maps * image, overwrite_x=True, workers=-1)
        spectra *= unshifted_mask
        coil_images = scipy.fft.ifft2(spectra, overwrite_x=True, workers=-1)
        coil_images *= conjugate_maps
        return coil_images.sum(axis=0) - rhs

    def apply_prox(step_size: float, image: np.ndarray) -> np.ndarray:
        return wavelet.synthesise(sigpy.soft_thresh(step_size * weight, wavelet.analyse(image)))

    solver = sigpy.alg.GradientMethod(
        compute_gradient, np.zeros_like(rhs), 1.0, apply_prox, accelerate=True
    )
    for _ in range(step_count):
        solver.update()
        if callback:
            callback(solver.x)
    return solver.x
