import os

import jax
import pytest
from hypothesis import settings

# Most of the tests' time is compilation, of which this saves a quarter.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=1")
jax.config.update("jax_num_cpu_devices", 4)  # For meshes. Other tests use only the first.

# Compiling without LLVM's optimisations saves a third more, but the code then runs 2 to 6 times as
# long, and rounds otherwise than users' does. These tests mind neither.
UNOPTIMISED = (
    "operators/",
    "priors/",
    "small_ball/test_interface.py",
    "solvers/test_derivative.py",
    "solvers/test_general.py",
    "solvers/test_preconditioning.py",
    "solvers/test_sharding.py",
    "solvers/test_solve.py",
    "solvers/test_transformations.py",
    "test_inputs.py",
    "test_manual.py",
    "test_notebooks.py",
    "test_processes.py",
)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=12, database=None)
settings.load_profile("seeded")


@pytest.fixture
def x64():
    """float64 for one test. The rest run in JAX's default float32, as most users do."""
    with jax.enable_x64():
        yield


@pytest.fixture
def compilations():
    """A list that grows whenever XLA compiles."""
    seen = []

    def listen(event, _, **__):
        if event.endswith("backend_compile_duration"):
            seen.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.fixture(autouse=True)
def _compile_quickly(request, monkeypatch):
    quick = request.node.nodeid.removeprefix("tests/").startswith(UNOPTIMISED)
    quick = quick and not request.node.get_closest_marker("exhaustive")
    jax.config.update("jax_disable_most_optimizations", quick)
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", str(quick))  # For child processes.


@pytest.fixture(autouse=True, scope="module")
def _release_programs():
    """Each compiled program holds memory maps, of which a process may have only so many."""
    yield
    jax.clear_caches()
