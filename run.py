"""Set up `.venv` with what a task needs, and run it.

python run.py example [ARGUMENTS]      restore a photograph (examples/deblur.py)
python run.py test [ARGUMENTS]         the tests
python run.py lint                     ruff and mypy
python run.py docs                     build the manual in site/
python run.py benchmarks [NAMES]       timings beside other libraries
python run.py accelerator [NAMES]      the tests and then those timings, on the GPU or TPU

If `.venv` does not suit the task, it is left unchanged and `.venv-2` is used instead.
"""

from __future__ import annotations  # Any Python may start this.

import contextlib
import itertools
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent
SUPPORTED_VERSIONS = ("3.14", "3.15")
# These tasks need the version in `.python-version`: h5py, OSQP and ASTRA have no later build.
PINNED_TASKS = ("test", "benchmarks", "accelerator")
# Only an environment that contains this file was created by this script, and may be deleted by it.
OWNERSHIP_MARKER = "created-by-run.txt"
TASKS = {
    "example": ("examples", [[ROOT / "examples" / "deblur.py"]]),
    "test": (
        "test",
        [["-m", "pytest", "--numprocesses=auto", "--maxprocesses=8", "--dist=worksteal"]],
    ),
    "lint": (
        "lint",
        [["-m", "ruff", "check"], ["-m", "ruff", "format", "--check"], ["-m", "mypy"]],
    ),
    "docs": ("docs", [["-m", "mkdocs", "build", "--strict"]]),
    "benchmarks": ("benchmarks", [["-m", "benchmarks"]]),
}
NO_ACCELERATOR = """\
JAX finds no GPU or TPU here, so nothing was run. For the CPU, use `test` and `benchmarks`.
An NVIDIA card needs a driver for CUDA 13. For any other, install its JAX plugin in {} first."""


def main(task: str = "", *arguments: str) -> None:
    if task not in (*TASKS, "accelerator"):
        sys.exit(__doc__)
    pinned_version = (ROOT / ".python-version").read_text().strip()
    other_versions = () if task in PINNED_TASKS else SUPPORTED_VERSIONS
    environment = prepare_environment(list(dict.fromkeys([pinned_version, *other_versions])))
    if environment.name != ".venv":
        print(f"Using {environment}, because .venv does not suit `{task}`.", flush=True)
    # The first process to use a GPU would take most of its memory from the others.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if task == "accelerator":
        # Only one process at a time can use a TPU.
        is_tpu = prepare_accelerator(environment) == "tpu"
        run_task(environment, "test", *["--numprocesses=0"] * is_tpu)
        task = "benchmarks"
    run_task(environment, task, *arguments)


def prepare_environment(versions: list[str]) -> Path:
    """Return a virtual environment that has pip and one of `versions`, creating it if necessary."""
    for environment in [ROOT / ".venv", *filter(is_owned, sorted(ROOT.glob(".venv-*")))]:
        if get_environment_version(environment) in versions:
            return environment
    interpreter = find_interpreter(versions)
    names = itertools.chain([".venv"], (f".venv-{number}" for number in itertools.count(2)))
    environment = next(ROOT / name for name in names if is_replaceable(ROOT / name))
    if is_owned(environment):
        shutil.rmtree(environment)
    environment.mkdir(exist_ok=True)
    # Written first, so that an interrupted creation is repaired by the next run.
    (environment / OWNERSHIP_MARKER).write_text("run.py rebuilds this environment if it breaks.\n")
    run_command([interpreter, "-m", "venv", environment])
    return environment


def is_owned(environment: Path) -> bool:
    return not environment.is_symlink() and (environment / OWNERSHIP_MARKER).is_file()


def is_replaceable(environment: Path) -> bool:
    """Whether the path is absent, an empty directory, or a broken environment of this script's."""
    if is_owned(environment):
        return get_environment_version(environment) is None
    if environment.is_dir():
        return not any(environment.iterdir())
    return not os.path.lexists(environment)


def find_interpreter(versions: list[str]) -> str:
    """Return the path of a Python that can create environments, preferring earlier `versions`."""
    for version in versions:
        # Search every directory: a version manager's shim may fail and hide a working interpreter.
        names = f"python{version}", "python3", "python"
        paths = (shutil.which(name, path=entry) for name in names for entry in os.get_exec_path())
        commands = [[path] for path in dict.fromkeys([sys.executable, *paths]) if path]
        for command in [*commands, ["py", f"-{version}"]]:  # The last is the Windows launcher.
            actual_version, interpreter = probe_interpreter(command, "ensurepip, venv")
            if actual_version == version:
                return interpreter
    sys.exit(
        f"This task needs Python {' or '.join(versions)} with its `venv` and `ensurepip` modules, "
        f"and none is on PATH. Install python{versions[0]}, and run the command again."
    )


def get_environment_version(environment: Path) -> str | None:
    """Return the environment's Python version, or None if it is incomplete or does not start."""
    if not (environment / "pyvenv.cfg").is_file():
        return None
    return probe_interpreter([get_python_path(environment)], "pip.__main__")[0]


def probe_interpreter(command: list[str | Path], modules: str) -> tuple[str | None, str]:
    """Return the version and base executable of a Python, or None if it cannot import `modules`."""
    script = f"import sys, {modules}; print('%d.%d' % sys.version_info[:2], sys._base_executable)"
    command = [*command, "-I", "-X", "utf8", "-c", script]
    with contextlib.suppress(OSError, subprocess.CalledProcessError):
        output = subprocess.check_output(command, stderr=subprocess.DEVNULL)
        version, _, executable = os.fsdecode(output).strip().partition(" ")
        return version, executable
    return None, ""


def get_python_path(environment: Path) -> Path:
    return environment / ("Scripts" if os.name == "nt" else "bin") / "python"


def run_task(environment: Path, task: str, *arguments: str) -> None:
    extra, commands = TASKS[task]
    install_extra(environment, extra)
    # The example's paths are relative to the caller's working directory.
    directory = None if task == "example" else ROOT
    for command in commands:
        run_command([get_python_path(environment), *command, *arguments], directory)


def prepare_accelerator(environment: Path) -> str:
    """Install JAX's plugin for the accelerator, and return the name of its platform."""
    has_tpu = "TPU_ACCELERATOR_TYPE" in os.environ or Path("/dev/accel0").exists()
    install_extra(environment, "cuda" if shutil.which("nvidia-smi") else "tpu" if has_tpu else "")
    probe = "import jax; device = jax.devices()[0]; print(device.platform, device.device_kind)"
    output = subprocess.check_output([get_python_path(environment), "-c", probe], text=True)
    platform, name = output.split(maxsplit=1)
    if platform == "cpu":
        sys.exit(NO_ACCELERATOR.format(environment.name))
    print("Running on", name, flush=True)
    return platform


def install_extra(environment: Path, extra: str) -> None:
    target = f"{ROOT}[{extra}]" if extra else ROOT
    python = get_python_path(environment)
    run_command([python, "-m", "pip", "install", "--quiet", "--editable", target])


def run_command(command: list[str | Path], directory: Path | None = ROOT) -> None:
    if status := subprocess.call(command, cwd=directory):
        sys.exit(status)


if __name__ == "__main__":
    main(*sys.argv[1:])
