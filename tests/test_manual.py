"""The code on each page of the manual runs, and gives what the page says."""

import re
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from scipy.fft import idct

from .oracles import gaussian_optimum

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.S | re.M)
PAGES = [
    path
    for path in [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
    if BLOCK.search(path.read_text("utf-8"))
]


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.stem)
def test_a_page(path):
    """Its blocks share their names, which the `check_` function of that page then inspects."""
    text, names = path.read_text("utf-8"), {"__name__": "__main__"}
    for block in BLOCK.finditer(text):
        above = "\n" * text.count("\n", 0, block.start(1))  # For the lines of a traceback.
        exec(compile(above + block[1], path, "exec"), names)
    globals()["check_" + path.stem.lower().replace("-", "_")](SimpleNamespace(**names))


def error(u, truth):
    return np.linalg.norm(u - truth)


def check_readme(page):
    assert error(page.solution.value, page.truth) < 0.7 * error(page.photo, page.truth)


def check_index(page):
    assert error(page.restored, page.sharp) < 0.7 * error(page.photo, page.sharp)


def check_conventions(page):
    assert page.prior.onsager_machlup(page.u) == pytest.approx(np.sum(abs(page.c)) / 0.5, rel=1e-5)


def check_credible(page):
    assert page.real.supported and not page.absent.supported
    assert page.slope.shape == (page.grid.size,) and np.isfinite(page.slope).all()


def check_devices(page):
    assert len(page.solutions.value.devices()) == len(page.solution.value.devices()) == page.count
    assert error(np.asarray(page.solution.value), page.truth) < 0.3 * error(0, page.truth)
    np.testing.assert_allclose(
        np.asarray(page.solutions.value)[1], page.restore(page.photos[1]).value, atol=1e-3
    )


def check_differentiation(page):
    assert page.slope < 0
    assert page.total == pytest.approx(float(page.slope), rel=0.02)


def check_evidence(page):
    assert page.tuned.prior.mean == pytest.approx(5, abs=0.3)
    assert page.tuned.potential.std == pytest.approx(0.1, rel=0.2)


def check_extending(page):
    echo = np.eye(100) + 0.7 * np.eye(100, k=-10)
    root = idct(np.diag(20 / np.arange(1, 101) ** 2), norm="ortho", axis=0)
    data = np.asarray(page.likelihood.data) - 0.5 * echo.sum(1)
    change, minimum = gaussian_optimum(echo, root @ root.T, data, 0.1)
    assert page.solution.objective == pytest.approx(minimum, rel=1e-5)
    np.testing.assert_allclose(page.solution.value, 0.5 + change, atol=2e-3)
    assert 0 < np.count_nonzero(page.found.coefficients) < 100 / 3
    assert error(page.found.value, page.truth) < 0.1 * np.linalg.norm(page.truth)
    with pytest.raises(ValueError, match="Echo: `gain` must"):
        page.Echo(jax.numpy.asarray(2.0))


def check_imaging(page):
    assert error(page.solution.value, page.truth) < error(page.baseline, page.truth) / 2


def check_modes(page):
    assert str(page.deep).count("consistent with") == 3 and "prove" not in str(page.deep)
    assert str(page.shallow).count("rejected") == 3
    gap = float(page.wells[1].objective - page.wells[0].objective)
    assert [page.shallow.weak_gaps.value[-1], 0.79] == pytest.approx([gap] * 2, abs=0.01)


def check_nonlinear(page):
    assert np.std(page.solution.value - page.truth) < 0.7 * np.std(page.truth)
    np.testing.assert_allclose([s.value for s in page.found.solutions], [[1], [-1]], atol=0.01)


def check_small_balls(page):
    assert page.mass.value == pytest.approx(-999.7936, abs=0.02)
    assert page.ratio.value[-1] == pytest.approx(-0.8219, abs=2e-3)


def check_tuning(page):
    assert page.tuned.potential.std == pytest.approx(0.02, rel=0.05)


def check_uncertainty(page):
    assert page.covered == pytest.approx(0.95, abs=0.02)
    assert abs(page.peak.mean - page.truth.max()) < 3 * page.peak.std
