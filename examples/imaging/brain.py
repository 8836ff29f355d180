"""A brain from an eighth of k-space, through eight coils."""

import numpy as np
from pictures import arguments, draw, estimate

import mapjax as mj

options = arguments(__doc__, "brain.png", kspace="cartesian_ksp.npy")
kspace = np.load(options.kspace)
grid = mj.Grid(kspace.shape[1:])
sense = mj.operators.Sense(grid, mj.operators.coil_maps(kspace), mask=np.any(kspace, 0))
kspace = kspace / np.percentile(abs(sense.adjoint(kspace)), 99)  # White matter is then near 1.
likelihood = mj.likelihoods.Gaussian(sense, kspace, std=0.02)

priors = {
    "Besov": mj.priors.Besov(grid, 1.0, scale=3e-4, levels=4),
    "Shift-invariant Besov": mj.priors.ShiftInvariant(
        mj.priors.Besov(grid, 1.0, scale=3e-4, wavelet="db2", levels=3)
    ),
    "Total variation": mj.priors.TotalVariation(grid, scale=5e-4),
}
images = {"Zero-filled": abs(sense.adjoint(kspace))}
for name, prior in priors.items():
    images[name] = abs(estimate(name, mj.Posterior(prior, likelihood)))
draw(options.output, [images], 1.3, "magnitude")
