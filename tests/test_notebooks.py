"""Each notebook runs in a process of its own, and each module comes from a notebook."""

import re

import forked
import nbformat
import pytest
from conftest import ROOT

NOTEBOOKS = sorted(path for path in (ROOT / "nbs").rglob("*.ipynb") if ".ipynb_checkpoints" not in path.parts)


def run_notebook(path, flags="", timeout=1500):
    return forked.run_forked(forked.notebook, [path, flags], ROOT, timeout)


def name(path):
    return path.relative_to(ROOT / "nbs").as_posix()


@pytest.mark.parametrize("notebook", NOTEBOOKS, ids=name)
def test_notebook(notebook, request):
    done = run_notebook(notebook, " ".join(set(request.config.option.flags.split()) - {"gpu"}))
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.gpu
@pytest.mark.parametrize("notebook", [path for path in NOTEBOOKS if "#| gpu" in path.read_text("utf-8")], ids=name)
def test_notebook_with_its_gpu_cells(notebook):
    done = run_notebook(notebook, "gpu")
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_runner_isolates_notebooks_and_reports_their_failures(tmp_path):
    def run(*cells, **options):
        notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
        nbformat.write(notebook, path := tmp_path / "planted.ipynb")
        return run_notebook(path, **options)

    flagged = "#| slow\nraise ValueError('the flagged cell ran')"
    assert run("import torch; torch.set_grad_enabled(False)", flagged).returncode == 0
    assert run("import sys, torch; assert torch.is_grad_enabled() and 'lineae' not in sys.modules").returncode == 0
    failed = run(flagged, flags="slow")
    assert failed.returncode == 1 and "the flagged cell ran" in failed.stderr
    with pytest.raises(AssertionError, match="did not end"):
        run("import threading; threading.Event().wait()", timeout=0.2)


def test_every_module_has_its_notebook():
    for module in (ROOT / "lineae").rglob("*.py"):
        if (text := module.read_text("utf-8")) and module.name != "_modidx.py":
            origin = re.search(r"File to edit: (\S+\.ipynb)", text)
            assert origin and (module.parent / origin[1]).is_file(), module
