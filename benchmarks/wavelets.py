"""The db4 transform in float32, beside the same transform as sparse matrices."""

from functools import partial

import jax.numpy as jnp
import numpy as np

from mapjax.transforms import Wavelet

from .sparse_operators import build_periodic_wavelet
from .timing import median_seconds, print_header, print_row


def wavelets() -> None:
    """Five periodic levels, called eagerly."""
    print_header("db4", "mapjax", "SciPy CSR", "ratio")
    for n in (512, 2048):
        u = np.random.default_rng(0).random((n, n), np.float32)
        ours, peer = Wavelet(u.shape, "db4", 5, "periodic"), build_periodic_wavelet(u.shape, 5)
        pairs = {
            "forward": (partial(ours.forward, jnp.asarray(u)), partial(peer.analyse, u)),
            "inverse": (
                partial(ours.inverse, ours.forward(u)),
                partial(peer.synthesise, peer.analyse(u)),
            ),
        }
        for direction, calls in pairs.items():
            mine, theirs = (1e3 * median_seconds(call) for call in calls)
            print_row(
                f"{n}², {direction}", f"{mine:.2f} ms", f"{theirs:.2f} ms", f"{theirs / mine:.1f}×"
            )
