"""Runs a notebook or the command in a process of its own, without waiting for the libraries to be imported again.

Importing torch and nbdev takes longer than most notebooks do. So a server imports the libraries once, and each job is a
child that is forked from it. The server runs no job and never imports lineae, so no job can affect another.
"""

import atexit
import gc
import multiprocessing
import os
import runpy
import sys
from pathlib import Path
from subprocess import CompletedProcess
from tempfile import TemporaryDirectory

LIBRARIES = [
    "cv2",
    "matplotlib.pyplot",
    "nbdev.test",
    "pytest",
    "scipy.optimize",
    "torch",
    "torch._dynamo",
    "onnxscript",
]
CONTEXT = multiprocessing.get_context("forkserver" if sys.platform == "linux" else "spawn")
multiprocessing.set_forkserver_preload(LIBRARIES)


def run_forked(job, words, cwd, timeout):
    """Like `subprocess.run` with captured text, for a `job` that reads its arguments from `sys.argv`."""
    with TemporaryDirectory() as folder:
        streams = [Path(folder, name) for name in ("stdout", "stderr")]
        child = CONTEXT.Process(target=_start, args=(job, list(map(str, words)), cwd, dict(os.environ), streams))
        child.start()
        try:
            child.join(timeout)
            finished = not child.is_alive()
        finally:
            child.kill()
            child.join()
        stdout, stderr = (path.read_text("utf-8", "replace") if path.exists() else "" for path in streams)
    assert finished, f"{words} did not end within {timeout} seconds\n{stdout}{stderr}"
    return CompletedProcess(words, child.exitcode, stdout, stderr)


def _start(job, words, cwd, environment, streams):
    gc.freeze()  # or each collection would walk through the libraries' objects, and so copy the server's memory
    multiprocessing.set_start_method(None, force=True)  # data loaders start their workers as they do for a user
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    for descriptor, path in enumerate(streams, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), descriptor)
    sys.argv = [job.__name__, *words]
    try:
        job()
    finally:
        atexit._run_exitfuncs()  # multiprocessing skips them, which would leave temporary folders behind


def notebook():
    """What `nbdev-test --path NOTEBOOK --flags FLAGS` does."""
    from nbdev.config import get_config
    from nbdev.test import test_nb

    (path, flags), config = sys.argv[1:], get_config()
    passed, seconds = test_nb(Path(path), config.tst_flags.split(), flags.split(), basepath=config.config_path)
    sys.exit("The notebook failed." if not passed else 0 if seconds else "The notebook was skipped.")


def lineae():
    """What `python -m lineae.cli` does."""
    runpy.run_module("lineae.cli", run_name="__main__", alter_sys=True)
