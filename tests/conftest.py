"""Flags, a private cache, and the material that is kept beside the repository."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import forked
import pytest

ROOT = Path(__file__).parent.parent
SHARED = Path(os.environ.get("LINEAE_SHARED", ROOT.parent / "shared"))
FLAGS = ("slow", "gpu")
# Tests start in this order, and the many short notebooks come last, so that the workers finish at about the same time.
LONGEST = ("test_study.py", "test_training.py", "test_export.py", "test_bundled.py", "tutorials/", "test_published.py")
LONGEST += ("test_docs.py", "test_detector.py", "test_command.py", "test_install.py", "[deployment/", "[runtime/")
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # a test may import ONNX Runtime before lineae
if "PYTEST_XDIST_WORKER" in os.environ:  # the workers already share the cores out
    os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_addoption(parser):
    parser.addoption("--flags", default="", help='also run the tests and notebook cells flagged "slow" or "gpu"')


def pytest_collection_modifyitems(config, items):
    for flag in set(FLAGS) - set(config.getoption("--flags").split()):
        for item in items:
            if item.get_closest_marker(flag):
                item.add_marker(pytest.mark.skip(reason=f"needs --flags {flag}"))
    items.sort(key=lambda item: next((rank for rank, part in enumerate(LONGEST) if part in item.nodeid), len(LONGEST)))


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """One cache for all workers of a run, apart from the user's."""
    base = tmp_path_factory.getbasetemp()
    os.environ["LINEAE_CACHE"] = str((base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "cache")


@pytest.fixture(scope="session")
def shared():
    if not (SHARED / "parity").is_dir():
        pytest.skip("the reference outputs and dev sets are not beside the repository (set LINEAE_SHARED)")
    return SHARED


@pytest.fixture(scope="session")
def formula(shared):
    """The parity kit: formula weights in the published layouts, and what the published networks make of them."""
    spec = importlib.util.spec_from_file_location("formula", shared / "parity/formula.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture
def command(tmp_path):
    """Runs `lineae` in a scratch folder, and checks its exit code."""

    def run(*words, code=0):
        if words[:1] == ("predict",):  # it must also work when torch has not been imported
            fresh = [sys.executable, "-m", "lineae.cli", *map(str, words)]
            done = subprocess.run(fresh, cwd=tmp_path, capture_output=True, text=True, timeout=900)
        else:
            done = forked.run_forked(forked.lineae, words, tmp_path, timeout=900)
        assert done.returncode == code and "Traceback" not in done.stderr, done.stdout + done.stderr
        return done

    return run
