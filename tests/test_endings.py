"""However a job ends, it does end, says why, and keeps what it had done."""

import json
import signal
import subprocess
import sys
import time

import pytest

import lineae
from lineae.data.synthetic import synthesise

TINY = {"variant": "a", "pretrained": False, "input_size": 64, "batch_size": 2, "device": "cpu"}


def run_script(text, folder):
    (folder / "script.py").write_text(text)
    return subprocess.run([sys.executable, "script.py"], cwd=folder, capture_output=True, text=True, timeout=300)


@pytest.mark.parametrize("method", ["spawn", pytest.param("forkserver", marks=pytest.mark.slow)])
def test_a_plain_script_trains_with_spawned_workers(method, tmp_path):
    script = f"""import multiprocessing, lineae
multiprocessing.set_start_method({method!r})
print("once")
lineae.train("synth:objects:2:64", steps=2, num_workers=1, output_dir="run", **{TINY})
"""
    done = run_script(script, tmp_path)
    assert (done.returncode, done.stdout) == (0, "once\n"), done.stderr
    assert (tmp_path / "run/run_complete.json").exists()


def test_an_image_that_goes_missing_ends_the_run(tmp_path):
    synthesise("objects", tmp_path / "set", count=4, val_count=2, size=64)
    script = f"""import pathlib, threading, time, lineae
def remove():
    while not pathlib.Path("run/state.pt").exists():
        time.sleep(0.02)
    pathlib.Path("set/train2017/000001.jpg").unlink()
threading.Thread(target=remove, daemon=True).start()
lineae.train("set", epochs=1000, num_workers=1, output_dir="run", **{TINY})
"""
    done = run_script(script, tmp_path)
    assert done.returncode == 1 and "worker process" not in done.stderr
    assert "LineaeError" in (last := done.stderr.splitlines()[-1]) and "000001.jpg: cannot be read" in last


def test_divergence_advises_a_lower_rate(tmp_path):
    with pytest.raises(lineae.LineaeError, match=r"diverged.*lower lr"):
        lineae.train("synth:objects:2:64", steps=3, lr=1e12, use_warmup=False, output_dir=tmp_path / "run", **TINY)


def test_a_run_that_died_before_its_first_save_starts_again(tmp_path, monkeypatch):
    options = {"steps": 1, "skip_eval": True, "output_dir": tmp_path / "run"} | TINY
    with monkeypatch.context() as patched, pytest.raises(SystemExit):
        patched.setattr("lineae.training.run_folder.Run.write_state", lambda *_: sys.exit())
        lineae.train("synth:objects:2:64", **options)
    assert lineae.train("synth:objects:2:64", **options).best.exists()
    with pytest.raises(lineae.LineaeError, match="already used"):
        lineae.train("synth:objects:2:64", **options)


def test_sigterm_keeps_the_predictions_so_far(tmp_path):
    words = [
        sys.executable,
        "-m",
        "lineae.cli",
        "predict",
        *[lineae.SAMPLE] * 3000,
        "--json",
        "a.jsonl",
        "--output",
        "out",
    ]
    with subprocess.Popen(words, cwd=tmp_path, stderr=subprocess.PIPE) as process:
        while not (tmp_path / "out/sample_lines_3.jpg").exists():
            assert process.poll() is None
            time.sleep(0.02)
        process.send_signal(signal.SIGTERM)
        assert process.wait(120) == 130
    rows = list(map(json.loads, (tmp_path / "a.jsonl").read_text().splitlines()))
    assert 3 <= len(rows) == len(list((tmp_path / "out").iterdir())) < 3000


def test_saving_spares_the_source_from_any_folder(tmp_path, monkeypatch):
    (photo := tmp_path / "a.jpg").write_bytes(lineae.SAMPLE.read_bytes())
    (tmp_path / "deeper").mkdir()
    monkeypatch.chdir(tmp_path)
    lines = lineae.load().predict("a.jpg")
    monkeypatch.chdir("deeper")
    with pytest.raises(lineae.LineaeError, match="is the source"):
        lines.save("../a.jpg")
    assert photo.read_bytes() == lineae.SAMPLE.read_bytes()


def test_telemetry_is_off_in_libraries_that_came_first(tmp_path):
    script = """import os
for name in ("HF_HUB_DISABLE_TELEMETRY", "DISABLE_TELEMETRY", "DO_NOT_TRACK"):
    os.environ.pop(name, None)
import huggingface_hub.constants as hub, onnxruntime
calls, before = [], hub.HF_HUB_DISABLE_TELEMETRY
onnxruntime.disable_telemetry_events = lambda: calls.append(1)
import lineae
print(before, hub.HF_HUB_DISABLE_TELEMETRY, calls)
"""
    assert run_script(script, tmp_path).stdout == "False True [1]\n"
