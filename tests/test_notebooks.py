"""The notebooks run in a real kernel, show each figure once, and find what their text says."""

import ast
import tempfile
from pathlib import Path

import nbformat
import pytest
from jupyter_client import AsyncKernelManager
from jupyter_core.utils import run_sync
from nbclient import NotebookClient

FOLDER = Path(__file__).parents[1] / "notebooks"


@pytest.fixture(scope="module")
def kernel():
    """One for all the notebooks, since each start takes seconds. Its sockets are files."""
    with tempfile.TemporaryDirectory() as folder:
        manager = AsyncKernelManager(transport="ipc", ip=f"{folder}/kernel")
        yield manager
        if manager.has_kernel:
            run_sync(manager.shutdown_kernel)(now=True)


@pytest.fixture
def run(kernel):
    def run(number, figures, results):
        """Run a notebook, and return the values of some expressions, and all that it has shown."""
        (path,) = FOLDER.glob(f"{number}-*.ipynb")
        notebook = nbformat.read(path, 4)
        assert not any(cell.get("outputs") for cell in notebook.cells)
        first = "%reset -f\n__import__('warnings').simplefilter('error')"
        last = f"print([float(x) for x in [{results}]])"
        notebook.cells[:0] = [nbformat.v4.new_code_cell(first)]
        notebook.cells.append(nbformat.v4.new_code_cell(last))
        client = NotebookClient(notebook, kernel, timeout=None, startup_timeout=600)
        try:
            client.execute()
        finally:
            client.kc.stop_channels()

        *outputs, printed = (
            output for cell in notebook.cells for output in cell.get("outputs", [])
        )
        shown = [output.data for output in outputs if "data" in output]
        assert sum("image/png" in forms for forms in shown) == figures
        assert all(len(forms["text/plain"]) < 1000 for forms in shown)
        return ast.literal_eval(printed.text), "\n".join(forms["text/plain"] for forms in shown)

    return run


def test_a_first_reconstruction(run):
    (before, after, std), shown = run(1, 3, "before, after, likelihood.std")
    assert after > before + 4
    assert std == pytest.approx(0.01, rel=0.1)
    assert "prior=TotalVariation(" in shown and "Solution(CONVERGED" in shown


def test_each_prior_wins_on_its_own_kind_of_signal(run):
    errors, _ = run(2, 4, "*jump_errors.values(), *smooth_errors.values(), kept")
    gaussian_on_jumps, besov_on_jumps, gaussian_on_smooth, besov_on_smooth, kept = errors
    assert besov_on_jumps < 0.75 * gaussian_on_jumps
    assert gaussian_on_smooth < 0.75 * besov_on_smooth
    assert kept < 256 / 4


def test_the_aquifer_lies_within_its_error_bars(run):
    spreads = "laplace.std[:, :16].mean(), laplace.std[:, 16:].mean(), left.std"
    (covered, miss, near, far, average), _ = run(
        3, 2, f"covered, left.mean - left_mean(truth), {spreads}"
    )
    assert covered > 0.85 and abs(miss) < 3 * average
    assert 2 * average < near < 0.8 * far


def test_what_is_learned_serves_another_photograph(run):
    (before, after, finest, *coarser), _ = run(4, 2, "before, after, *learned")
    assert after > before + 1
    assert finest > max(coarser)


def test_the_ratios_of_masses_tend_to_their_limits(run):
    ends = "*(c.log_ratios.value[i] for c in (curve, wells) for i in (0, -1))"
    (first, last, *gaps), shown = run(5, 1, ends)
    limit = 0.3**2 * 5**2 / 2  # Half the square of the move, over that coefficient's variance.
    assert first < limit / 2 and last == pytest.approx(limit, abs=0.01)
    assert gaps[0] > 0 and gaps[1] == pytest.approx(0.787, abs=0.01)
    assert shown.count("±") == 9 and "UNRELIABLE" not in shown
