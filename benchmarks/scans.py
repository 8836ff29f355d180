"""The measured data in the folder that MAPJAX_DATA names."""

import os
from pathlib import Path

import h5py
import numpy as np

import mapjax as mj

from .timing import MissingError


def find(name: str) -> Path:
    if "MAPJAX_DATA" not in os.environ:
        raise MissingError("MAPJAX_DATA is not set")
    return Path(os.environ["MAPJAX_DATA"], name)


def tooth(stride: int) -> tuple[np.ndarray, np.ndarray]:
    """Views and their angles, binned to 256 detectors about the axis, which is then the middle."""
    with h5py.File(find("ct_tooth/tooth.h5")) as file:
        readings = [file["exchange"][name][:, 0] for name in ("data", "data_white", "data_dark")]
        angles = np.deg2rad(file["exchange/theta"])
    views = np.asarray(mj.operators.line_integrals(*readings), np.float32)[::stride, 40:552]
    return views.reshape(-1, 256, 2).mean(-1), angles[::stride]


def brain() -> np.ndarray:
    """k-space, scaled to an image near 1."""
    kspace = np.load(find("mri_brain_sigpy/cartesian_ksp.npy"))
    maps = np.asarray(mj.operators.coil_maps(kspace))
    image = mj.operators.Sense(mj.Grid(kspace.shape[1:]), maps).adjoint(kspace)
    return kspace / np.percentile(abs(image), 99).astype(np.float32)
