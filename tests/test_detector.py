"""A detector owns its model, travels between processes, and leaves the program around it alone."""

import copy
import hashlib
import inspect
import json
import logging
import os
import pickle
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pytest
import torch

import lineae
from lineae.core import ASSETS
from lineae.data.synthetic import synthesise
from lineae.io.images import read_image, write_image
from lineae.runtime import runners
from lineae.weights.downloads import BUNDLED
from lineae.weights.store import read_network, save_weights

SMALL = {"device": "cpu", "input_size": "96x128", "precision": "fp32"}
GRAPH = SMALL | {"batch_size": 2}  # the same everywhere, so that one cached export serves all tests
ONCE = {"warmup": 0, "iterations": 1, "repeats": 1}


def best(detector, **options):
    lines = detector.predict(lineae.SAMPLE, threshold=0, max_lines=10, **options)
    return np.column_stack([lines.xyxy, lines.scores])


def same(first, second):
    return np.allclose(first, second, atol=0.01)


def python(program, *words, threads=1):
    """Runs a program of its own, since a hang or a changed setting must not reach other tests."""
    command = [sys.executable, "-c", program, *map(str, words)]
    environment = os.environ | {"OMP_NUM_THREADS": str(threads), "OMP_WAIT_POLICY": "passive"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr


def spoil(network):
    with torch.no_grad():
        network.backbone.core.stem.stem1.conv.weight.neg_()
    return network


@pytest.fixture(scope="module")
def detector():
    return lineae.load(backend="torch", **SMALL)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return synthesise("drawings", tmp_path_factory.mktemp("data") / "drawn", count=1, val_count=2, size=96)


@pytest.mark.parametrize("change", ["rewritten", "deleted"])
def test_a_detector_outlives_its_file(change, detector, data, tmp_path):
    save_weights(read_network(BUNDLED), path := tmp_path / "best.safetensors", notes={"epoch": 1})
    digest, loaded = hashlib.sha256(path.read_bytes()).hexdigest(), lineae.load(path, backend="torch", **SMALL)
    save_weights(spoil(read_network(path)), path, notes={"epoch": 2})
    assert not same(best(lineae.load(path, backend="torch", **SMALL)), best(detector))
    if change == "deleted":
        path.unlink()

    assert same(best(loaded, tta=True), best(detector, tta=True))
    assert same(best(pickle.loads(pickle.dumps(loaded))), best(detector))
    (row,) = lineae.benchmark(loaded, batch_sizes=[2], memory=change == "deleted", **ONCE)["models"]
    for report in (row, lineae.evaluate(loaded, data)):
        assert (report["sha256"], report["notes"]) == (digest, {"epoch": 1})
    if change == "deleted" and sys.platform == "linux":
        assert row["peak_mb"] > 50


def test_a_graph_back_end_gives_the_network_that_it_runs(tmp_path):
    loaded = lineae.load(path := shutil.copy(BUNDLED, tmp_path), **GRAPH)
    save_weights(spoil(read_network(path)), path)
    wanted = read_network(BUNDLED).state_dict()
    assert all(torch.equal(tensor, wanted[name]) for name, tensor in loaded.network.state_dict().items())


def test_a_network_in_memory_may_go_on_training(detector):
    loaded = lineae.load(network := read_network(BUNDLED), **SMALL)
    spoil(network)
    assert same(best(loaded, tta=True), best(detector, tta=True))
    assert same(best(pickle.loads(pickle.dumps(loaded))), best(detector))


def test_a_detector_is_copied_and_sent_to_a_new_process(detector):
    loaded = lineae.load(**GRAPH)
    assert same(best(copy.deepcopy(loaded)), best(detector))
    with get_context("spawn").Pool(1) as pool:
        lines = pool.apply_async(loaded.predict, (lineae.SAMPLE, 0, 10)).get(timeout=300)
    assert same(lines.xyxy, best(detector)[:, :4])


def test_a_long_stream_keeps_its_order_and_its_results_before_an_error(tmp_path):
    """Past its first frames, two are worked on at a time."""
    loaded, photo = lineae.load(threads=2, **GRAPH), read_image(lineae.SAMPLE)
    for number in range(61):
        write_image(tmp_path / f"{number:02}.bmp", photo[number : number + 100, 2 * number : 2 * number + 140])
    (tmp_path / "61.bmp").write_bytes(b"")
    results = []
    with pytest.raises(lineae.LineaeError, match=r"61\.bmp"):
        results.extend(loaded.stream(tmp_path, threshold=0, max_lines=5))
    assert [Path(lines.source).stem for lines in results] == [f"{number:02}" for number in range(61)]
    assert all(same(lines.xyxy, loaded.predict(lines.source, 0, 5).xyxy) for lines in results)
    assert loaded.backend != "openvino" or "_halves" in vars(loaded)


@pytest.mark.parametrize("backend", ["torch", "onnxruntime", "auto"])
def test_one_thread_is_all_that_computes(backend):
    loaded, photo = lineae.load(backend=backend, threads=1, **GRAPH), np.zeros((96, 128, 3), np.uint8)
    list(loaded.detect([photo]))
    process, thread = time.process_time(), time.thread_time()
    for _ in range(20):
        list(loaded.detect([photo]))
    assert time.thread_time() - thread > 0.9 * (time.process_time() - process)


def test_a_second_load_needs_no_torch():
    lineae.load(**GRAPH)
    python(f"import sys, lineae; lineae.load(**{GRAPH}).predict(lineae.SAMPLE); assert 'torch' not in sys.modules")


FORKS = f"""
import os, signal, sys, threading, numpy as np, lineae

def run(detector):
    return np.array([lines.xyxy for lines in detector.stream([lineae.SAMPLE] * 3, threshold=0, max_lines=10)])

def fork(detector, expected=None):
    if not (child := os.fork()):
        signal.alarm(120)
        found = run(detector)
        again = run(lineae.load(backend=detector.backend, **{GRAPH}))
        del detector
        sys.exit(not np.allclose([found, again], found if expected is None else expected, atol=0.01))
    assert os.waitpid(child, 0)[1] == 0

def keep_predicting():
    while not stop.is_set():
        run(detector)

detector, stop = lineae.load(backend=sys.argv[1], **{GRAPH}), threading.Event()
fork(detector)
fork(detector, expected := run(detector))
threading.Thread(target=keep_predicting, daemon=True).start()
for _ in range(2):
    fork(detector, expected)
stop.set()
assert np.allclose(run(detector), expected, atol=0.01)
os._exit(0)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system has no fork")
@pytest.mark.parametrize("backend", ["torch", "onnxruntime", "auto"])
def test_a_forked_child_predicts_and_exits(backend):
    lineae.load(**GRAPH)
    python(FORKS, backend, threads=2)


def test_a_forked_child_is_told_that_it_has_no_gpu(detector):
    on_gpu = runners.Runner(lambda: detector.detect.backend, detector.detect.interface, device="cuda:0")

    def child():
        with pytest.raises(lineae.LineaeError, match="spawn"):
            list(on_gpu([np.zeros((8, 8, 3), np.uint8)]))

    (process := get_context("fork").Process(target=child)).start()
    process.join()
    assert process.exitcode == 0


SETTINGS = f"""
import logging, sys, torch, lineae
from lineae.models.torch_settings import full_float32
from torch import backends as b

def settings():
    owners = b, b.cudnn, b.cudnn.conv, b.cudnn.rnn, b.cuda.matmul, b.mkldnn, b.mkldnn.conv, b.mkldnn.matmul
    values, root = [], b.fp32_precision
    for b.fp32_precision in ("ieee", "tf32", root):  # shows which settings follow their parent
        values.append([owner.fp32_precision for owner in owners])
    flags = b.cudnn.benchmark, b.cudnn.enabled, b.mkldnn.enabled, torch.is_grad_enabled(), torch.get_num_threads()
    return values, flags, torch.get_rng_state().tolist(), logging.root.manager.disable, logging.root.handlers[:]

scores = lambda detector: detector.predict(lineae.SAMPLE, threshold=0, max_lines=10).scores
expected = scores(lineae.load(backend="torch", **{SMALL}))
for statement in sys.argv[1:]:
    exec(statement)
    before = settings()
    assert abs(scores(lineae.load(backend="torch", **{SMALL})) - expected).max() < 1e-4, statement
    with full_float32(torch.device("cuda")):
        assert {{b.cudnn.conv.fp32_precision, b.cuda.matmul.fp32_precision}} <= {{"ieee", "none"}}, statement
    assert settings() == before, statement
assert abs(scores(lineae.load(**{SMALL})) - expected).max() < 1e-3  # this exports
assert settings() == before
"""


def test_the_hosts_settings_are_left_as_they_were(monkeypatch, tmp_path):
    monkeypatch.setenv("LINEAE_CACHE", str(tmp_path))
    statements = ["b.cudnn.benchmark = True"]
    statements += [f"b.fp32_precision = {value!r}" for value in ("ieee", "tf32", "bf16", "none")]
    statements += ["b.cudnn.fp32_precision = 'tf32'", "b.cuda.matmul.fp32_precision = 'tf32'"]
    statements += ["b.cudnn.allow_tf32 = False", "b.cudnn.allow_tf32 = b.cuda.matmul.allow_tf32 = True"]
    statements += ["torch.set_float32_matmul_precision('medium')", "b.cudnn.conv.fp32_precision = 'ieee'"]
    python(SETTINGS, *statements, "b.fp32_precision = 'ieee'")


def test_overlapping_predictions_restore_the_settings(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    first, second = (lineae.load(backend="torch", device="cpu", input_size=96) for _ in range(2))
    first_in, second_in, first_out = (threading.Event() for _ in range(3))
    seen = []

    def hold_first(*_):
        first_in.set()
        assert second_in.wait(60)

    def hold_second(*_):
        second_in.set()
        assert first_out.wait(60)
        seen.append(torch.backends.mkldnn.matmul.fp32_precision)

    first.network.register_forward_pre_hook(hold_first)
    second.network.register_forward_pre_hook(hold_second)
    with torch.backends.flags(fp32_precision="tf32"), ThreadPoolExecutor(1) as pool:
        pool.submit(best, first).add_done_callback(lambda _: first_out.set())
        assert first_in.wait(60)
        best(second)
        assert torch.backends.cudnn.benchmark and torch.backends.mkldnn.matmul.fp32_precision == "tf32"
    assert seen == ["ieee"]


def test_overlapping_exports_restore_logging():
    from lineae.runtime.onnx_graph import quiet

    second_in, first_out = threading.Event(), threading.Event()

    def second():
        with quiet():
            second_in.set()
            first_out.wait(60)

    with ThreadPoolExecutor(1) as pool:
        with quiet():
            pool.submit(second)
            second_in.wait(0.2)  # it may get in, or wait for its turn
        first_out.set()
    assert logging.root.manager.disable == logging.NOTSET


def test_a_detector_says_what_it_is(detector):
    variant = read_network(BUNDLED).config.variant
    assert (detector.variant, detector.input_size, detector.class_names) == (variant, (96, 128), ("line",))
    assert f"variant={variant!r}, input_size=(96, 128), class_names=('line',)" in repr(detector)
    for function in (lineae.load, lineae.benchmark):
        assert {"device", "backend", "input_size", "precision"} <= inspect.signature(function).parameters.keys()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"variant": "xl"}, "not xl; leave variant out"),
        ({"variant": "huge"}, "unknown variant"),
        ({"flow_steps": 2}, "flow_steps would have no effect"),
        ({"num_querys": None}, "did you mean 'num_queries'"),
        ({"num_queries": True}, "must be a whole number"),
        ({"batch_size": 1.5}, "must be a whole number"),
    ],
)
@pytest.mark.parametrize("backend", ["torch", "auto"])
def test_an_argument_without_effect_is_refused(backend, options, message):
    with pytest.raises(lineae.LineaeError, match=message):
        lineae.load(backend=backend, **GRAPH | options)


def test_other_calls_refuse_such_arguments_too(detector, data, tmp_path):
    for call, message in [
        (lambda: lineae.export(detector, tmp_path / "m.onnx", max_sap_drop=1), "without data"),
        (lambda: lineae.export(detector, tmp_path / "m.onnx", variant="xl"), "not xl"),
        (lambda: lineae.export(detector, tmp_path / "m.engine", batch_size=None), "one batch size"),
        (lambda: lineae.evaluate(detector, data, render_only=True), "without render_dir"),
        (lambda: lineae.evaluate(detector, data, render_only=True, render_dir=tmp_path, plot="a.png"), "plot would"),
        (lambda: lineae.benchmark(detector, input_size=64), "input_size would have no effect"),
    ]:
        with pytest.raises(lineae.LineaeError, match=message):
            call()


def test_an_evaluation_prints_as_a_table(detector, data, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    report = lineae.evaluate(detector, {"<mine>": data}, plot="~/pr.png", render_dir="~/renders")
    head, row, counts, _, precision, _, remark, worst = (text.split() for text in repr(report).splitlines())
    assert head[:5] == ["data", "split", "images", "sap5", "sap10"] and str(report) == repr(report)
    assert row[:5] == ["<mine>", "val", "2", f"{report['sap5']:.2f}", f"{report['sap10']:.2f}"] and "nothing" in remark
    assert {"precision", "recall", "f1", "count_error"} < set(counts) and "worst" in worst
    assert {"placement_px", "repeatability"} < set(precision) and 0 < report["placement_px"] < 1
    assert "<td>&lt;mine&gt;</td><td>val</td>" in report._repr_html_()
    assert json.loads(json.dumps(report)) == report and report["datasets"]["<mine>"]["pictures"] == 2
    assert (tmp_path / "pr.png").is_file() and len(list(tmp_path.glob("renders/*/*.png"))) == 2


@pytest.mark.parametrize("module", ["core/config.py", "geometry/shapes.py", "runtime/backends/torch_backend.py"])
def test_a_change_of_code_renews_the_cached_graphs(module, monkeypatch, tmp_path):
    shutil.copytree(ASSETS.parent, tmp_path / "lineae", ignore=shutil.ignore_patterns("assets", "__pycache__"))
    monkeypatch.setattr(runners, "ASSETS", tmp_path / "lineae/assets")
    before = runners._code_version.__wrapped__()
    Path(tmp_path, "lineae", module).write_text("# another release")
    assert runners._code_version.__wrapped__() != before
