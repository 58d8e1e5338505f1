"""A layer of the package imports only itself and the layers before it, and no import hides in a string."""

import ast
import re
from importlib.util import resolve_name
from pathlib import Path

import pytest
from conftest import ROOT

ORDER = "core files, io, geometry viz line_files lines, models, weights, data, runtime, evaluation, deployment"
ORDER += ", training, flow, study, widgets, cli"
RANKS = {name: rank for rank, names in enumerate(ORDER.split(", ")) for name in names.split()}
DYNAMIC = {"import_module", "__import__", "run_module", "resolve_name", "spec_from_file_location"}
STATEMENT = re.compile(r"\bimport\s[\w\s,.]*\blineae\b|\bfrom\s+lineae[\w.]*\s+import\b")
# A module's name, as `python -m` takes it. Public names are exempt, since a study runs the command as a user does.
MODULE = re.compile(rf"lineae\.({'|'.join(RANKS)})[\w.:]*")
PUBLIC = ("lineae.cli", "lineae.widgets")


def used_names(node, package):
    """The dotted names that a node imports, or reaches through the package as `lineae.train` does."""
    match node:
        case ast.Import(names):
            return [alias.name for alias in names]
        case ast.ImportFrom(module, names, level):
            base = resolve_name("." * level + (module or ""), package)
            return [f"{base}.{alias.name}" for alias in names]
        case ast.Attribute(ast.Name("lineae"), name):
            return [f"lineae.{name}"]
    return []


def hides_an_import(text):
    return STATEMENT.search(text) or (MODULE.fullmatch(text) and text not in PUBLIC)


def faults(path, source):
    """What is wrong with the imports of the module at `path`, which starts with `lineae/`."""
    layer, nodes = path.with_suffix("").parts[1], list(ast.walk(ast.parse(source)))
    if layer not in (*RANKS, "__init__"):
        yield f"{path}: {layer} is an unknown layer"
        return
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    for node in nodes:
        place = f"{path}:{getattr(node, 'lineno', 0)}"
        for name in used_names(node, ".".join(path.parent.parts)):
            top, target, *_ = [*name.split("."), "__version__"]  # a bare `import lineae` is good for its version
            if top == "lineae" and target != "__version__" and layer != "__init__":
                if target not in RANKS:
                    yield f"{place}: {name} is not in a known layer"
                elif RANKS[target] > RANKS[layer]:
                    yield f"{place}: {layer} uses the later layer {target}"
        if DYNAMIC & {getattr(node, field, None) for field in ("id", "attr", "name")}:
            yield f"{place}: a dynamic import"
        if isinstance(node, ast.Constant) and node not in docstrings and hides_an_import(str(node.value)):
            yield f"{place}: an import in a string"


def test_a_layer_imports_only_those_before_it():
    modules = [path for path in (ROOT / "lineae").rglob("*.py") if path.name != "_modidx.py"]
    assert {path.relative_to(ROOT / "lineae").with_suffix("").parts[0] for path in modules} >= RANKS.keys()
    found = [fault for path in modules for fault in faults(path.relative_to(ROOT), path.read_text("utf-8"))]
    assert not found, "\n".join(found)


@pytest.mark.parametrize(
    ("path", "source", "fault"),
    [
        ("io/a.py", "from ..models.network import Network", "later layer models"),
        ("io/a.py", "from .. import viz", "later layer viz"),
        ("io/a.py", "import os, lineae.training.loop as loop", "later layer training"),
        ("io/a.py", "def f():\n    from lineae.data import split", "later layer data"),
        ("io/a.py", "if TYPE_CHECKING:\n    from ..lines import Lines", "later layer lines"),
        ("data/formats/a.py", "from ...runtime import detector", "later layer runtime"),
        ("data/synthetic/__init__.py", "from ...cli import common", "later layer cli"),
        ("lines.py", "from .weights.store import read_network", "later layer weights"),
        ("runtime/a.py", "from lineae import train", "lineae.train is not in a known layer"),
        ("runtime/a.py", "import lineae\nlineae.export()", "lineae.export is not in a known layer"),
        ("extras/a.py", "", "unknown layer"),
        ("extras.py", "", "unknown layer"),
        ("io/a.py", "importlib.import_module(name)", "dynamic import"),
        ("io/a.py", "from importlib import import_module as get", "dynamic import"),
        ("__init__.py", "__import__(name)", "dynamic import"),
        ("io/a.py", "run([python, '-c', 'import sys, lineae; lineae.load()'])", "in a string"),
        ("io/a.py", "program = f'from lineae.cli import {name}'", "in a string"),
        ("io/a.py", "run([python, '-m', 'lineae.training.loop'])", "in a string"),
    ],
)
def test_each_kind_of_fault_is_caught(path, source, fault):
    (found,) = faults(Path("lineae", path), source)
    assert fault in found


@pytest.mark.parametrize(
    ("path", "source"),
    [
        ("data/formats/a.py", "from ..split import Split\nfrom ...io import images\nimport numpy.random"),
        ("viz.py", "from .geometry.segments import clip"),
        ("core/a.py", '"""Works after `import lineae`."""\nimport lineae\nlineae.__version__'),
        ("__init__.py", "from .cli import common"),
    ],
)
def test_sound_imports_pass(path, source):
    assert not list(faults(Path("lineae", path), source))
