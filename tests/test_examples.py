"""The example scripts, run as users run them."""

import os
import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import mapjax as mj

ROOT = Path(__file__).parents[1]


def run(script, monkeypatch, *arguments):
    monkeypatch.setenv("MPLBACKEND", "agg")
    monkeypatch.setattr(sys, "argv", [script, *map(str, arguments)])
    path = ROOT / "examples" / script
    monkeypatch.syspath_prepend(path.parent)
    runpy.run_path(str(path), run_name="__main__")


@pytest.mark.exhaustive
@pytest.mark.skipif("MAPJAX_DATA" not in os.environ, reason="MAPJAX_DATA is not set")
def test_the_galaxies_are_fitted_under_both_priors(tmp_path, monkeypatch, capsys):
    survey = Path(os.environ["MAPJAX_DATA"], "astro_hsc", "hsc_cosmos_35.npz")
    run("galaxies.py", monkeypatch, survey, "--output", tmp_path / "galaxies.png")
    fits = [float(x) for x in re.findall(r"chi-squared (\S+)", capsys.readouterr().out)]
    assert len(fits) == 10
    assert 0.5 < min(fits) < max(fits) < 5


@pytest.mark.exhaustive  # A notebook learns through the solve in the usual run.
@pytest.mark.parametrize("name", ["colour", "prior", "psf", "penalty", "sensors"])
def test_a_few_steps_improve_the_result(name, tmp_path, monkeypatch, capsys):
    script, options = (
        (f"learning/{name}.py", ["--steps", 16 if name == "penalty" else 4])
        if name != "colour"
        else ("colour.py", [])
    )
    run(script, monkeypatch, "--output", tmp_path / "out.png", *options)
    before, after = map(float, re.search(r"(\S+) -> (\S+)", capsys.readouterr().out).groups())
    assert after < 0.9 * before if name == "sensors" else after > before + 0.05
    assert (tmp_path / "out.png").exists()


SCANS = {
    "tooth": (["ct_tooth/tooth.h5"], r"variation.*error of (\S+)", 0, 0.017),
    "pet": (
        ["ct_pet_transmission/phan_trans.mat", "ct_pet_transmission/phan_blank.mat"],
        r"tissue has (\S+)",
        0.085,
        0.1,
    ),
    "discs": (
        ["ct_htc2022/htc2022_ta_sparse_example.mat", "ct_htc2022/ta_seg.png"],
        r"box: Matthews correlation (\S+)",
        0.8,
        1,
    ),
    "brain": (["mri_brain_sigpy/cartesian_ksp.npy"], r"variation: (\d+) steps", 1, 400),
    "priors": ([], r"√n, n = 2048: the step is (\S+)", 0, 0.7),
}


@pytest.mark.exhaustive
@pytest.mark.skipif("MAPJAX_DATA" not in os.environ, reason="MAPJAX_DATA is not set")
@pytest.mark.parametrize("name", SCANS)
def test_the_imaging_examples(name, tmp_path, monkeypatch, capsys):
    files, pattern, low, high = SCANS[name]
    paths = [Path(os.environ["MAPJAX_DATA"], file) for file in files]
    run(f"imaging/{name}.py", monkeypatch, *paths, "--output", tmp_path / "out.png")
    assert low <= float(re.search(pattern, capsys.readouterr().out)[1]) <= high


@pytest.mark.exhaustive
def test_the_spill_arrives_when_it_was_forecast(tmp_path, monkeypatch, capsys):
    run("nonlinear/contamination.py", monkeypatch, "--output", tmp_path / "out.png")
    truth, *forecasts = map(float, re.findall(r"arrival after (\S+)", capsys.readouterr().out))
    assert forecasts == pytest.approx([truth] * 2, rel=0.3)


@pytest.mark.exhaustive
def test_the_epidemic_in_diffrax(tmp_path, monkeypatch, capsys):
    run("nonlinear/epidemic.py", monkeypatch, "--output", tmp_path / "out.png")
    assert float(re.search(r"error of (\S+)", capsys.readouterr().out)[1]) < 0.03


def test_the_double_well_has_the_onsager_machlup_functional_of_its_diffusion():
    example = runpy.run_path(str(ROOT / "examples" / "nonlinear" / "double_well.py"))
    prior = mj.priors.Brownian(example["TIMES"], 0.6, -1.0)
    posterior, t = mj.Posterior(prior, example["dynamics"]()), np.linspace(0, 30, 10**5)

    def path(t):
        return -1 + 1.5 * np.sin(t / 3) ** 2

    x = path(t)
    rates = (np.gradient(x, t) - x + x**3) ** 2 / 0.6**2 + 1 - 3 * x**2
    constant = -0.25 / 0.6**2  # V(x(0)) / σ², which the example leaves out.
    found = posterior.onsager_machlup(path(example["TIMES"])) - constant
    assert found == pytest.approx(np.trapezoid(rates, t) / 2, abs=0.06)


@pytest.mark.exhaustive
@pytest.mark.skipif("MAPJAX_DATA" not in os.environ, reason="MAPJAX_DATA is not set")
def test_the_map_of_zinc(tmp_path, monkeypatch, capsys):
    files = [
        Path(os.environ["MAPJAX_DATA"], "spatial_meuse", f"meuse{x}.csv") for x in ("", "_grid")
    ]
    run("inference/zinc.py", monkeypatch, *files, "--output", tmp_path / "out.png")
    nugget = float(re.search(r"noise (\S+),", capsys.readouterr().out)[1]) ** 2
    assert 0.04 < nugget < 0.12  # gstat's variogram has 0.05, under a rougher model.


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["ratios", "lambley", "agapiou"])
def test_the_panels_on_modes_are_drawn(name, tmp_path, monkeypatch):
    run(f"modes/{name}.py", monkeypatch, "--output", tmp_path / "out.png")
    with Image.open(tmp_path / "out.png") as written:
        assert np.std(np.array(written)) > 10
