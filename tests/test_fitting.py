"""With no options, a run fits itself to its data, and leaves a model that is ready to use."""

import json

import pytest

import lineae
from lineae.data.synthetic import synthesise
from lineae.training import loop
from lineae.weights.store import read_network

TINY = {"variant": "a", "pretrained": False, "input_size": 64, "batch_size": 2, "device": "cpu"}


def test_calibration_reaches_the_weights_an_export_and_the_report(tmp_path):
    data = synthesise("drawings", tmp_path / "set", count=2, val_count=4, size=256)
    run = lineae.train(data, steps=1, lr=1e-6, batch_size=2, refine=True, output_dir=tmp_path / "run")
    chosen, detector = json.loads(run.completion_file.read_text())["calibration"], lineae.load(run, backend="torch")
    settings = detector.config.inference
    assert list(settings.thresholds) == chosen["thresholds"] and settings.refine and settings.num_queries < 1200
    assert (
        chosen["figures"]["f1"] == pytest.approx(lineae.evaluate(detector, data)["f1"]) and chosen["figures"]["f1"] > 60
    )

    strict = lineae.load(run, backend="torch", thresholds=0.8, input_size=256)
    lineae.export(strict, tmp_path / "m.onnx")
    exported = lineae.load(tmp_path / "m.onnx", backend="onnxruntime")
    assert (
        exported.predict(lineae.SAMPLE).scores.min(initial=1) >= 0.8 > exported.predict(lineae.SAMPLE, 0.3).scores.min()
    )


def test_a_rehearsal_changes_nothing(tmp_path, monkeypatch, capsys):
    weights = []
    for least in (1, 99):
        monkeypatch.setattr(loop, "LEAST_TIMED_STEPS", least)
        run = lineae.train("synth:objects:2:64", steps=3, skip_eval=True, output_dir=tmp_path / str(least), **TINY)
        weights.append(read_network(run.last).state_dict())
        assert ("minutes, into" in capsys.readouterr().err) == (least == 1)
    assert all(tensor.equal(weights[1][name]) for name, tensor in weights[0].items())


def test_a_plateau_and_a_budget_end_a_run_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "validate", lambda *_: {"sap10": 50.0})
    options = {"epochs": 1000, "validation_render_count": 0} | TINY
    early = lineae.train("synth:objects:2:64", patience=4, output_dir=tmp_path / "early", **options)
    assert json.loads(early.completion_file.read_text())["steps"] == 6
    short = lineae.train("synth:objects:2:64", minutes=1e-6, output_dir=tmp_path / "short", **options)
    assert json.loads(short.completion_file.read_text())["steps"] == 2


def test_a_planned_run_resumes_to_any_length(tmp_path):
    options = {"input_size": 64, "batch_size": 2, "output_dir": tmp_path / "run"}
    run = lineae.train("synth:objects:2:64", max_train_steps=1, **options)
    assert lineae.train(resume=run, epochs=3).log[-1]["step"] == 3 and run.completion_file.exists()
