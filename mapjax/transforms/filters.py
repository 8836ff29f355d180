"""One level of an orthonormal wavelet transform on an interval, as a matrix.

With 2N taps, row i of each half of the matrix covers samples 2i − N + 1 to 2i + N, which is
PyWavelets' alignment. The N rows nearest each end do not fit, so they are replaced: the rows that
remain leave a small orthogonal complement, and it is split into low-pass rows, which span the
low-degree polynomials, and high-pass rows, which therefore annihilate them. All of this runs once
for each length, in NumPy and float64.
"""

import functools

import numpy as np
import pywt

FAMILIES = ("haar", "db", "sym", "coif")
_DEGREES = 4  # Each end reproduces cubics at most: higher powers are poorly conditioned.


@functools.cache
def taps(name: str) -> np.ndarray:
    """The low-pass and high-pass filters of an orthogonal wavelet, as two rows."""
    families = [pywt.wavelist(family) for family in FAMILIES]
    if not any(name in names for names in families):
        valid = ", ".join(" to ".join(dict.fromkeys((n[0], n[-1]))) for n in families)
        raise ValueError(f"`wavelet` must name an orthogonal wavelet ({valid}), but got {name!r}.")
    wavelet = pywt.Wavelet(name)
    return np.array([wavelet.rec_lo, wavelet.rec_hi])


@functools.lru_cache(maxsize=64)
def level_matrices(
    name: str, length: int, levels: int, periodic: bool, dense_up_to: int
) -> tuple[np.ndarray, ...]:
    """The matrix of each level of an axis, finest first, with the n // 2 low-pass rows on top.

    A level longer than `dense_up_to` gets the matrix of its two ends alone: 4N samples from each,
    and one more from the last end where the length is odd.
    """
    filters = taps(name)
    half = filters.shape[1] // 2
    # Powers of the distance from either end, followed down the levels: the boundary rows turn a
    # polynomial into something else, and that is what the next level has to reproduce.
    degrees = np.arange(1 if periodic else 2 * min(half, _DEGREES))
    powers = ((np.arange(length) + 0.5) / length)[:, None] ** degrees
    smooth = np.stack([powers, powers[::-1]], axis=1)

    matrices = []
    wraps = periodic  # Plain wrapping is orthonormal until the first odd length.
    for _ in range(min(levels, length.bit_length() - 1)):
        n = len(smooth)
        wraps = wraps and n % 2 == 0
        whole = n <= max(dense_up_to, 8 * half + 1)
        ends = smooth if whole else smooth[np.r_[: 4 * half, -4 * half - n % 2 : 0]]
        if wraps:
            matrix = np.concatenate([_rows(f, len(ends), periodic) for f in filters])
        else:
            matrix = _adapted(filters, ends, periodic)
        matrices.append(matrix)

        low = np.tensordot(matrix[: len(ends) // 2], ends, 1)
        if not whole:
            windows = np.lib.stride_tricks.sliding_window_view(smooth, 2 * half, axis=0)
            interior = windows[half + 1 :: 2][: n // 2 - 2 * half] @ filters[0]
            low = np.concatenate([low[:half], interior, low[-half:]])
        smooth = low
    return tuple(matrices)


def _rows(filter_: np.ndarray, n: int, periodic: bool) -> np.ndarray:
    """The n // 2 shifts of a filter, wrapped or folded back where they pass an end."""
    row = np.arange(n // 2)[:, None]
    column = 2 * row + np.arange(len(filter_)) - len(filter_) // 2 + 1
    column = column % n if periodic else np.minimum(column % (2 * n), (-1 - column) % (2 * n))
    rows = np.zeros((n // 2, n))
    np.add.at(rows, (row, column), filter_)
    return rows


def _adapted(filters: np.ndarray, smooth: np.ndarray, periodic: bool) -> np.ndarray:
    """The orthogonal matrix whose low-pass rows span `smooth`, of shape (sample, end, degree)."""
    n, half = len(smooth), filters.shape[1] // 2
    low, high = (_rows(f, n, periodic) for f in filters)
    fits = np.zeros(n // 2, bool)
    fits[half : max(n // 2 - half, 0)] = True
    count = np.count_nonzero(~fits)
    space = _complement(np.concatenate([low[fits], high[fits]]).T)

    if periodic or n < 6 * half - 2:  # The two ends touch, and are treated as one.
        required = smooth[:, 0, :count]
    else:
        sample = np.arange(n)[:, None]
        near, smooth = 3 * half - 1, smooth[..., : min(half, _DEGREES)]
        required = np.hstack(
            [smooth[:, 0] * (sample < near), smooth[:, 1] * (sample >= n - near - n % 2)]
        )
    # What freedom is left goes to resembling the filter's own rows.
    rest = space @ _complement(space.T @ required)
    rest = rest @ np.linalg.svd(rest.T @ low[~fits].T)[0]
    edge_high = rest[:, count - required.shape[1] :]
    edge_low = space @ _complement(space.T @ edge_high)

    edge_low, edge_high = _localise(edge_low, periodic), _localise(edge_high, periodic)
    edge_low *= np.where(edge_low @ smooth[:, 0, 0] < 0, -1, 1)[:, None]
    return np.concatenate(
        [
            edge_low[:half],
            low[fits],
            edge_low[half:],
            edge_high[:half],
            high[fits],
            edge_high[half:],
        ]
    )


def _complement(columns: np.ndarray) -> np.ndarray:
    return np.linalg.qr(columns, mode="complete")[0][:, columns.shape[1] :]


def _localise(basis: np.ndarray, periodic: bool) -> np.ndarray:
    """The most concentrated rows that span the columns of `basis`, in order of position.

    They are the eigenvectors of position within the span. An ℓ¹ norm depends on the basis, so the
    choice has to be a canonical one and not whichever a factorisation returned.
    """
    n = len(basis)
    position = np.roll(np.arange(n), n // 2) if periodic else np.arange(n)
    rows = (basis @ np.linalg.eigh(basis.T @ (position[:, None] * basis))[1]).T
    rows = rows[np.argsort(rows**2 @ np.arange(n))]
    first = np.argmax(abs(rows) > 0.6 * abs(rows).max(axis=1, keepdims=True), axis=1)
    return rows * np.sign(rows[np.arange(len(rows)), first])[:, None]
