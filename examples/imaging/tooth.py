"""A synchrotron scan of a tooth, from all its views and from a sixth of them."""

import h5py
import numpy as np
from pictures import arguments, draw, estimate

import mapjax as mj

options = arguments(__doc__, "tooth.png", scan="tooth.h5")
with h5py.File(options.scan) as file:
    readings = [file["exchange"][name][:, 0] for name in ("data", "data_white", "data_dark")]
    angles = np.deg2rad(file["exchange/theta"])
sinogram = np.asarray(mj.operators.line_integrals(*readings))
centre = mj.operators.rotation_axis(sinogram, angles)
print(f"The axis is at detector {centre:.1f}")

grid = mj.Grid((256, 256), spacing=2.5)  # The file gives no length, so a detector is the unit.
prior = mj.priors.TotalVariation(grid, scale=6e-4)


def radon(views: np.ndarray) -> mj.operators.Radon:
    return mj.operators.Radon(grid, angles[views], sinogram.shape[1], spacing=1.0, centre=centre)


rows = []
for stride in (1, 6):
    used = np.arange(len(angles)) % stride == 0
    likelihood = mj.likelihoods.Gaussian(radon(used), sinogram[used], std=0.008)
    baseline, label = radon(used).fbp(sinogram[used]), f"{used.sum()} views"
    image = estimate(label, mj.Posterior(prior, likelihood, bounds=(0, None)), init=baseline)
    rows.append({f"Back-projection, {label}": baseline, f"Total variation, {label}": image})

for name, image in rows[-1].items():
    error = np.sqrt(np.mean((radon(~used)(image) - sinogram[~used]) ** 2))
    print(f"{name}: predicts the unused views with an RMS error of {error:.4f}")
draw(options.output, rows, 0.01, "attenuation per detector width")
