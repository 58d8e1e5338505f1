"""Each notebook runs in a process of its own, and each module comes from a notebook."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import ROOT

NOTEBOOKS = sorted(path for path in (ROOT / "nbs").rglob("*.ipynb") if ".ipynb_checkpoints" not in path.parts)


@pytest.mark.parametrize("notebook", NOTEBOOKS, ids=lambda path: path.relative_to(ROOT / "nbs").as_posix())
def test_notebook(notebook, request):
    words = [Path(sys.executable).with_name("nbdev_test"), "--path", notebook, "--flags", request.config.option.flags]
    done = subprocess.run(words, cwd=ROOT, capture_output=True, text=True, timeout=1500)
    assert done.returncode == 0 and "Success." in done.stdout, done.stdout + done.stderr


def test_every_module_has_its_notebook():
    for module in (ROOT / "lineae").rglob("*.py"):
        if (text := module.read_text("utf-8")) and module.name != "_modidx.py":
            origin = re.search(r"File to edit: (\S+\.ipynb)", text)
            assert origin and (module.parent / origin[1]).is_file(), module


def test_a_layer_imports_only_those_before_it():
    layers = ["core", "io", "geometry", "models", "weights", "data", "runtime", "evaluation", "deployment", "training"]
    layers += ["flow", "study", "widgets", "cli"]
    for module in (ROOT / "lineae").glob("*/*.py"):
        imported = set(re.findall(r"from (?:\.\.|lineae\.)(\w+)", module.read_text("utf-8"))) & set(layers)
        assert all(layers.index(layer) <= layers.index(module.parent.name) for layer in imported), module
