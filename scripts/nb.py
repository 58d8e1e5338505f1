"""Edit notebooks as text.

python scripts/nb.py open nbs/02_geometry.ipynb   # writes .scratch/02_geometry.py, for you to edit
python scripts/nb.py save nbs/02_geometry.ipynb   # writes it back, formats, exports, then runs and stores it
"""

import argparse
import os
import re
import subprocess
import sys
from pathlib import Path

import jupytext
import nbformat
from jupytext.combine import combine_inputs_with_outputs
from nbclient import NotebookClient

FLAGGED = re.compile(r"^#\| *(slow|gpu|notest|eval: false)", re.MULTILINE)
WIDGET = "application/vnd.jupyter.widget-view+json"
KERNEL = {"kernelspec": {"display_name": "python3", "language": "python", "name": "python3"}}


def scratch(path: Path) -> Path:
    return Path(".scratch") / path.relative_to("nbs").with_suffix(".py")


def write_text(path: Path) -> None:
    scratch(path).parent.mkdir(parents=True, exist_ok=True)
    jupytext.write(jupytext.read(path), scratch(path), fmt="py:percent")


def write_notebook(path: Path) -> None:
    notebook = jupytext.read(scratch(path), fmt="py:percent")
    if path.exists():  # keeps the cells' ids
        notebook = combine_inputs_with_outputs(notebook, nbformat.read(path, 4))
    notebook.metadata = nbformat.from_dict(KERNEL)
    path.parent.mkdir(parents=True, exist_ok=True)
    nbformat.write(notebook, path)


def execute(path: Path) -> None:
    notebook = nbformat.read(path, 4)
    unflagged = [cell for cell in notebook.cells if not FLAGGED.search(cell.source)]
    runnable = nbformat.NotebookNode(notebook, cells=unflagged)
    NotebookClient(runnable, record_timing=False, store_widget_state=False).execute(cwd=path.parent)
    for cell in unflagged:  # progress bars and warnings differ from run to run
        if cell.cell_type == "code":
            cell.outputs = [
                out for out in cell.outputs if out.get("name") != "stderr" and WIDGET not in out.get("data", {})
            ]
    nbformat.write(notebook, path)


def save(paths: list[Path], run: bool) -> None:
    for path in paths:
        write_notebook(path)
    subprocess.run(["ruff", "check", "--quiet", "--fix-only", "--select", "I", *paths], check=True)
    subprocess.run(["ruff", "format", "--quiet", *paths], check=True)
    subprocess.run(["nbdev-export"], check=True)
    for path in paths:
        write_text(path)
    for path in paths if run else []:
        execute(path)
        print("passed:", path)
    subprocess.run(["nbdev-clean"], check=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=["open", "save"])
    parser.add_argument("notebooks", nargs="+", type=Path)
    parser.add_argument("--no-run", action="store_true", help="export without running")
    arguments = parser.parse_args()
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # a notebook may import ONNX Runtime before lineae
    if arguments.action == "save":
        save(arguments.notebooks, run=not arguments.no_run)
    else:
        for notebook_path in arguments.notebooks:
            write_text(notebook_path)
