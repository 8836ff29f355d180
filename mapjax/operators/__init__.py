"""Forward maps, all linear but `Darcy`. Any JAX function serves as a nonlinear one too."""

from .base import AbstractOperator, Filtering, Stencil
from .basic import Identity, Linear, Mask, Matrix
from .blur import Blur
from .checking import check
from .darcy import Darcy, Paths
from .foreign import Foreign
from .fourier import Fourier, Sense, coil_maps
from .heat import Heat
from .points import Points
from .psf import disc_psf, gaussian_psf, line_psf
from .resampling import Downsample, Upsample
from .scans import line_integrals, rotation_axis
from .tomography import FanBeam, Radon

__all__ = [
    "AbstractOperator",
    "Blur",
    "Darcy",
    "Downsample",
    "FanBeam",
    "Filtering",
    "Foreign",
    "Fourier",
    "Heat",
    "Identity",
    "Linear",
    "Mask",
    "Matrix",
    "Paths",
    "Points",
    "Radon",
    "Sense",
    "Stencil",
    "Upsample",
    "check",
    "coil_maps",
    "disc_psf",
    "gaussian_psf",
    "line_integrals",
    "line_psf",
    "rotation_axis",
]
