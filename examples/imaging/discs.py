"""An acrylic disc with holes, from a fan-beam scan of 60° or 90° (Helsinki, 2022)."""

import numpy as np
import scipy.io
from pictures import arguments, draw, estimate
from PIL import Image
from skimage.filters import threshold_otsu

import mapjax as mj

ACRYLIC = 0.036  # Per millimetre.

options = arguments(__doc__, "discs.png", scan="a .mat file", reference="its segmentation")
scan = scipy.io.loadmat(options.scan, simplify_cells=True)["CtDataLimited"]
angles = np.deg2rad(scan["parameters"]["angles"])
sinogram = scan["sinogram"].reshape(len(angles), 140, 4).mean(-1)  # Binned to suit the grid.
with Image.open(options.reference) as opened:
    reference = np.array(opened.convert("1").resize((128, 128)))

grid = mj.Grid((128, 128), spacing=4 * 0.1483223)  # Millimetres.
fan = mj.operators.FanBeam(grid, angles, 140, spacing=0.8, source=410.66, detector=143.08)
# Beam hardening, and not noise, sets the size of the errors.
likelihood = mj.likelihoods.Gaussian(fan, sinogram, std=0.02)
# The upper bound says what the disc is made of, and that it is no wider than 72 mm.
radius = np.linalg.norm(grid.centres - grid.centres.mean((0, 1)), axis=-1)
bounds = 0, ACRYLIC * (radius < 37)
posterior = mj.Posterior(mj.priors.TotalVariation(grid, scale=1.2e-2), likelihood, bounds)

images = {"Back-projection": np.array(fan.fbp(sinogram))}
images["Total variation in a box"] = estimate("Total variation", posterior)
for name, image in images.items():
    solid = image > threshold_otsu(np.maximum(image, 0))
    print(f"{name}: Matthews correlation {np.corrcoef(solid.ravel(), reference.ravel())[0, 1]:.3f}")
draw(options.output, [images | {"Reference": ACRYLIC * reference}], 0.04, "attenuation per mm")
