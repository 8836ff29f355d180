"""The attenuation of a chest phantom, from a PET transmission scan with few counts."""

import numpy as np
import scipy.io
from pictures import arguments, draw, estimate

import mapjax as mj

options = arguments(__doc__, "pet.png", counts="phan_trans.mat", blank="phan_blank.mat")
counts, blank = (scipy.io.loadmat(path)["test"].T for path in (options.counts, options.blank))
views, bins = counts.shape
angles = np.arange(views) * np.pi / views
sinogram = np.log(blank / np.maximum(counts, 0.5))
centre = mj.operators.rotation_axis(sinogram, angles)
print(f"The axis is at bin {centre:.1f}")

grid = mj.Grid((128, 128), spacing=0.421875)  # Centimetres.
radon = mj.operators.Radon(grid, angles, bins, spacing=0.3375, centre=centre)
likelihood = mj.likelihoods.Transmission(radon, counts, blank)
priors = {
    "Total variation": mj.priors.TotalVariation(grid, scale=2e-2),
    "Shift-invariant Besov": mj.priors.ShiftInvariant(
        mj.priors.Besov(grid, 1.0, scale=4e-4, wavelet="db2", levels=3)
    ),
}
images = {"Back-projection": radon.fbp(sinogram)}
for name, prior in priors.items():
    image = images[name] = estimate(name, mj.Posterior(prior, likelihood, bounds=(0, None)))
    print(f"{name}: soft tissue has {np.median(image[image > 0.07]):.3f} per cm")
draw(options.output, [images], 0.16, "attenuation per cm")
