"""With no options, a run fits itself to its data, and leaves a model that is ready to use."""

import json
import shutil

import numpy as np
import pytest

import lineae
from lineae.data.convert import write_dataset
from lineae.data.split import Labels, Record, Split
from lineae.data.synthetic import synthesise
from lineae.io.images import cv2, write_image
from lineae.runtime.pipelines import reconfigure
from lineae.training import loop
from lineae.weights.downloads import BUNDLED
from lineae.weights.store import read_network, save_weights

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


def small_model(path):
    save_weights(reconfigure(read_network(BUNDLED), input_size=128, num_queries=300), path)
    return path


def specks(folder, count, rng):
    """Images of 512 pixels, each with twelve strokes of 14 pixels that do not touch."""
    records = []
    for number in range(count):
        rgb = cv2.resize(rng.integers(90, 170, (6, 6, 3), np.uint8), (512, 512), interpolation=cv2.INTER_CUBIC)
        cells, angles = rng.choice(64, 12, replace=False), rng.uniform(0, np.pi, 12)
        centres = 64 * np.c_[cells % 8, cells // 8] + rng.uniform(16, 48, (12, 2))
        halves = 7 * np.c_[np.cos(angles), np.sin(angles)]
        lines = np.c_[centres - halves, centres + halves].round().astype(int)
        for x1, y1, x2, y2 in lines.tolist():
            cv2.line(rgb, (x1, y1), (x2, y2), (255, 255, 255), 2, cv2.LINE_AA)
        write_image(path := folder / f"{number}.png", rgb)
        records.append(Record(path, (512, 512), Labels.of(lines + 0.5)))
    return Split.of(records, folder)


@pytest.mark.slow
def test_tiny_objects_are_learnt_from_crops_and_found_in_tiles(tmp_path):
    rng, start = np.random.default_rng(0), small_model(tmp_path / "start.safetensors")
    splits = {name: specks(tmp_path / name, count, rng) for name, count in (("train", 24), ("val", 4), ("test", 4))}
    write_dataset(splits, data := tmp_path / "set")
    detector = lineae.load(lineae.train(data, init_checkpoint=start, steps=150, output_dir=tmp_path / "run"))
    assert detector.config.inference.tile == 128
    report = lineae.evaluate(detector, data, split="test")
    assert report["f1"] > 90 and report["count_error"] < 10, report


def test_unlabelled_images_are_trained_on_and_may_not_be_validation_images(tmp_path):
    data, more = (
        synthesise("drawings", tmp_path / name, 2, 2, size=96, seed=seed) for seed, name in enumerate(("set", "more"))
    )
    options = TINY | {"distill_teacher_checkpoint": small_model(tmp_path / "teacher.safetensors"), "epochs": 2}
    options |= {"distill_allow_unqualified_teacher": True, "distill_unlabelled": more / "train2017"}
    whole = lineae.train(data, output_dir=tmp_path / "whole", **options)
    assert whole.log[-1]["step"] == 4  # two epochs of two labelled and two unlabelled images
    resumed = lineae.train(resume=lineae.train(data, output_dir=tmp_path / "parts", max_train_steps=1, **options))
    weights = read_network(resumed.last).state_dict()
    assert all(tensor.equal(weights[name]) for name, tensor in read_network(whole.last).state_dict().items())

    shutil.copy(next((data / "val2017").iterdir()), more / "train2017/copy.jpg")
    with pytest.raises(lineae.LineaeError, match=r"copy\.jpg"):
        lineae.train(data, output_dir=tmp_path / "leak", **options)
