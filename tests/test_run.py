"""`run.py` in a temporary project, with mock interpreters and mock task commands."""

import ast
import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[1] / "run.py"
pytestmark = pytest.mark.skipif(os.name == "nt", reason="The mock interpreters are shell scripts.")

# It reports its version, creates an environment that links to it, and accepts any other command.
MOCK_INTERPRETER = """#!/bin/sh
PATH=/usr/bin:/bin
case "$*" in
  *version_info*) echo {version} {path} ;;
  "-m venv "*) mkdir -p "$3/bin" && touch "$3/pyvenv.cfg" && ln -s {path} "$3/bin/python" ;;
  *jax.devices*) echo "$MOCK_DEVICE" ;;
  *) echo "{version} $XLA_PYTHON_CLIENT_PREALLOCATE $*" >> {log} ;;
esac
"""


class Project:
    """A project directory whose PATH contains only the mock interpreters."""

    def __init__(self, root, module):
        self.root, self.module = root, module
        self.environment, self.log = root / ".venv", root / "commands.log"

    def install_python(self, version, directory="bin"):
        path = self.root / directory / f"python{version}"
        path.write_text(MOCK_INTERPRETER.format(version=version, path=path, log=self.log))
        path.chmod(0o755)
        return path

    def create_user_environment(self, interpreter):
        subprocess.check_call([interpreter, "-m", "venv", self.environment])

    def run_task(self, *arguments):
        """Return the logged commands, each after the version of the interpreter that ran it."""
        self.log.write_text("")
        self.module.main(*arguments)
        return self.log.read_text().splitlines()

    def list_environments(self):
        return sorted(path.name for path in self.root.glob(".venv*"))


@pytest.fixture
def project(tmp_path, monkeypatch):
    spec = importlib.util.spec_from_file_location("run", SCRIPT)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.ROOT = tmp_path
    (tmp_path / ".python-version").write_text("3.14\n")
    directories = [tmp_path / "shims", tmp_path / "bin"]
    for directory in directories:
        directory.mkdir()
    monkeypatch.setenv("PATH", os.pathsep.join(map(str, directories)))
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "")  # Registers the restoration.
    monkeypatch.delenv("XLA_PYTHON_CLIENT_PREALLOCATE")
    result = Project(tmp_path, module)
    monkeypatch.setattr(sys, "executable", str(result.install_python("3.9")))
    return result


def test_syntax_is_accepted_by_old_interpreters():
    assert ast.parse(SCRIPT.read_text(), feature_version=(3, 8)).body


def test_example_runs_on_latest_version(project):
    project.install_python("3.15")
    install, example = project.run_task("example", "--disc", "2")
    assert install.startswith("3.15") and install.endswith("[examples]")
    assert example.endswith("deblur.py --disc 2")


@pytest.mark.parametrize(("task", "version"), [("test", "3.15"), ("example", "3.13")])
def test_missing_interpreter_is_reported_before_any_change(project, task, version):
    project.install_python(version)
    with pytest.raises(SystemExit, match=r"needs Python 3\.14"):
        project.run_task(task)
    assert project.list_environments() == []


def test_failing_shim_does_not_hide_interpreter(project):
    project.install_python("3.14", "shims").write_text("#!/bin/sh\nexit 127\n")
    project.install_python("3.14")
    project.install_python("3.15")
    assert project.run_task("example")[-1].startswith("3.14")


def test_working_environment_of_other_version_is_kept(project):
    project.install_python("3.15")
    project.run_task("example")
    project.install_python("3.14")
    for _ in range(2):
        assert project.run_task("test")[-1].startswith("3.14")
    assert project.run_task("example")[-1].startswith("3.15")
    assert project.list_environments() == [".venv", ".venv-2"]


@pytest.mark.parametrize("missing", ["bin/python3.14", ".venv/bin/python", ".venv/pyvenv.cfg"])
def test_own_broken_environment_is_rebuilt(project, missing):
    project.install_python("3.14")
    project.install_python("3.15")
    project.run_task("example")
    (project.root / missing).unlink()
    assert project.run_task("example")[-1].endswith("deblur.py")
    assert project.list_environments() == [".venv"]


@pytest.mark.parametrize("state", ["too old", "interpreter deleted", "incomplete", "symlink"])
def test_unsuitable_user_environment_is_unchanged(project, state):
    interpreter = project.install_python("3.12")
    project.create_user_environment(interpreter)
    (project.environment / "notes.txt").write_text("user data")
    if state == "interpreter deleted":
        interpreter.unlink()
    elif state == "incomplete":
        shutil.rmtree(project.environment / "bin")
    elif state == "symlink":
        project.environment.symlink_to(project.environment.rename(project.root / "elsewhere"))
    expected_files = sorted(project.environment.rglob("*"))
    project.install_python("3.15")
    assert project.run_task("example")[-1].startswith("3.15")
    assert sorted(project.environment.rglob("*")) == expected_files


def test_suitable_user_environment_is_used(project):
    project.create_user_environment(project.install_python("3.15"))
    project.install_python("3.14")
    assert project.run_task("example")[-1].startswith("3.15")
    assert project.list_environments() == [".venv"]


def test_real_environment_without_pip_is_incomplete(project):
    arguments = ["-m", "venv", "--without-pip", project.environment]
    subprocess.check_call([sys._base_executable, *arguments])
    assert project.module.get_environment_version(project.environment) is None
    version, _ = project.module.probe_interpreter([project.environment / "bin/python"], "os")
    assert version == f"{sys.version_info.major}.{sys.version_info.minor}"


def test_accelerator_runs_tests_before_benchmarks(project, monkeypatch, capsys):
    project.install_python("3.14")
    (project.root / "bin" / "nvidia-smi").touch(0o755)
    monkeypatch.setenv("MOCK_DEVICE", "gpu NVIDIA H100")
    commands = project.run_task("accelerator", "gpu")
    expected = ["[cuda]", "[test]", "-m pytest", "[benchmarks]", "-m benchmarks gpu"]
    assert all(part in command for part, command in zip(expected, commands, strict=True))
    assert all(command.startswith("3.14 false ") for command in commands)
    assert "NVIDIA H100" in capsys.readouterr().out


def test_accelerator_without_device_runs_nothing(project, monkeypatch):
    project.install_python("3.14")
    monkeypatch.setenv("MOCK_DEVICE", "cpu cpu")
    with pytest.raises(SystemExit, match="no GPU or TPU"):
        project.run_task("accelerator")
    (command,) = project.log.read_text().splitlines()
    assert "pip install" in command
