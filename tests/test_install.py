"""The package, installed away from the checkout: with this environment's dependencies, the oldest, and the newest."""

import os
import shutil
import subprocess
import sys

import pytest
from conftest import ROOT


def run(*words, **options):
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def copy_of_the_source(source):
    shutil.copytree(ROOT / "lineae", source / "lineae", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "MANIFEST.in", "README.md", "LICENSE", "NOTICE"):
        shutil.copy(ROOT / name, source)
    return source


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_predict_works_after_installing(route, tmp_path):
    source, site = copy_of_the_source(tmp_path / "source"), tmp_path / "site"
    if route == "wheel":
        run(sys.executable, "-m", "build", "--no-isolation", source)  # by way of the sdist
        (package,) = (source / "dist").glob("*.whl")
    else:
        for words in (["init"], ["add", "."], ["-c", "user.name=test", "-c", "user.email=", "commit", "-m", "test"]):
            run("git", *words, cwd=source)
        package = f"git+{source.as_uri()}"
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--target", site, package)

    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    assert str(site) in run(sys.executable, "-c", "import lineae; print(lineae.SAMPLE)", **options)
    assert '"lines": [[' in run(
        site / "bin/lineae", "predict", site / "lineae/assets/sample.jpg", "--json", "-", **options
    )


@pytest.mark.slow
@pytest.mark.parametrize("resolution", ["lowest-direct", "highest"])
def test_the_stated_requirements_are_enough(resolution, tmp_path):
    uv, home = (sys.executable, "-m", "uv"), tmp_path / "venv"
    run(*uv, "venv", "--python", sys.executable, home)
    run(*uv, "pip", "install", "--python", home, "--resolution", resolution, copy_of_the_source(tmp_path / "source"))
    job = shutil.copy(ROOT / "tests/whole_job.py", tmp_path)
    run(home / "bin/python", job, ROOT / "tests/golden/turned.heic", cwd=tmp_path, env=os.environ | {"PYTHONPATH": ""})
    shutil.rmtree(home)
