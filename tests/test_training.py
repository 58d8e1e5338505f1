"""Training as a whole: that it learns, and that no mishap loses or spoils a run."""

import json
import os
import resource
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import ROOT
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import lineae
from lineae.core.variants import VARIANTS
from lineae.data.convert import write_dataset
from lineae.data.dataset import read_split
from lineae.data.formats.layout import annotation_file, image_folder, write_coco
from lineae.data.split import Labels, Record, Split
from lineae.data.synthetic import synthesise
from lineae.io.images import cv2, write_image
from lineae.training.batches import Batches
from lineae.training.options import TrainConfig
from lineae.training.run_folder import Run
from lineae.weights.store import read_network

FORMAT_ONE = "6e3b0a6"  # the commit that fixed version 1 of the stored formats
TINY = {"variant": "a", "pretrained": False, "input_size": 96, "batch_size": 2, "device": "cpu"}
WORDS = ["train", "--options", *(f"{name}={value}" for name, value in TINY.items())]


@pytest.fixture(scope="module")
def screws(tmp_path_factory):
    return synthesise("objects", tmp_path_factory.mktemp("data") / "screws", count=6, val_count=3, size=96)


def drawn(root, counts, part="train", seed=0):
    """Images of so many bars each, light ones of class 0 and dark ones of class 1."""
    rng, records = np.random.default_rng(seed), []
    for number, count in enumerate(counts):
        rgb, lines = rng.integers(120, 136, (128, 128, 3), np.uint8), rng.integers(12, 116, (count, 4))
        for kind, (x1, y1, x2, y2) in enumerate(lines.tolist()):
            cv2.line(rgb, (x1, y1), (x2, y2), (255 * (1 - kind % 2),) * 3, 2, cv2.LINE_AA)
        write_image(path := image_folder(root, part) / f"{number}.png", rgb)
        records.append(Record(path, (128, 128), Labels.of(lines + 0.5, np.arange(count) % 2)))
    write_coco(Split.of(records, root, ("light", "dark")), annotation_file(root, part), path.parent)
    return root


def same_weights(first, second):
    ours, theirs = (read_network(run.last).state_dict() for run in (first, second))
    return all(torch.equal(ours[name], theirs[name]) for name in ours)


FROM_SCRATCH = {"variant": "a", "pretrained": False}


@pytest.mark.parametrize(
    "options",
    [
        pytest.param(FROM_SCRATCH | {"steps": 150}, id="fast, from scratch"),
        pytest.param({"recipe": "published", "steps": 100, "use_dn": False}, id="published, fine-tuning"),
        pytest.param(FROM_SCRATCH | {"recipe": "published", "steps": 900}, id="published", marks=pytest.mark.slow),
    ],
)
def test_training_converges(options, tmp_path):
    """The network learns where the eight bars of two images are, and which class each has."""
    data, small = drawn(tmp_path / "bars", [4, 4]), {"input_size": 96, "batch_size": 2, "num_queries": 30}
    quick = {"augment": False, "skip_eval": True, "eval_interval": 1000, "device": "cpu"}
    run = lineae.train(data, output_dir=tmp_path / "run", **small, **quick, **options)
    report = lineae.evaluate(lineae.load(run, backend="torch"), data, split="train")
    assert min(report["sap10/light"], report["sap10/dark"]) > 70


@pytest.mark.parametrize(
    "variant", [pytest.param(v, marks=[pytest.mark.slow] * (v not in ("f", "s"))) for v in VARIANTS if v[0] not in "23"]
)
def test_a_variant_takes_a_step(variant, screws, tmp_path):
    options = TINY | {"variant": variant, "recipe": "published", "max_train_steps": 1, "skip_eval": True}
    run = lineae.train(data=screws, output_dir=tmp_path, verify_optimizer_step=True, **options)
    assert run.read_state()["step"] == 1 and not run.completion_file.exists()


def test_the_run_folder(command, screws, tmp_path):
    command(
        *WORDS, "recipe=published", "validation_render_keep_best=1", "--data", screws, "--output", "run", "--epochs", 4
    )
    run = Run(tmp_path / "run")
    tags = EventAccumulator(str(run.folder)).Reload().Tags()["scalars"]
    losses = {f"Loss/loss_{kind}{suffix}" for kind in ("logits", "line") for suffix in ("", "_0", "_interm", "_dn_1")}
    assert losses | {"Loss/total", "Lr/pg_3", "GradNorm/pg_0", "Test/loss", "Test/sap10", "Test/deploy_sap5"} <= set(
        tags
    )
    assert [row["epoch"] for row in run.log] == [0, 1, 2, 3] and len(list(run.renders.iterdir())) == 1
    assert run.curves.exists() and json.loads(run.completion_file.read_text())["steps"] == 12
    assert lineae.load(run, backend="torch").config.class_names == ("screw",)

    before = run.best.read_bytes()
    assert "already used" in command(*WORDS, "--data", screws, "--output", "run", code=2).stderr
    assert "lr=0.0008, not 0.1" in command("train", "--resume", "run", "--options", "lr=0.1", code=2).stderr
    assert run.best.read_bytes() == before


def test_sigterm_saves_and_the_run_resumes_exactly(screws, tmp_path):
    data = shutil.copytree(screws, tmp_path / "screws")
    words = [sys.executable, "-m", "lineae.cli", *WORDS, "--data", data, "--output", "stopped", "--epochs", "5"]
    with subprocess.Popen([*words, "--num-workers", "1"], cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if line.startswith("epoch 1 of"))
        process.send_signal(signal.SIGTERM)
        assert "continue with --resume" in process.stderr.read() and process.wait() == 130
    moved = data.rename(tmp_path / "moved")
    resumed = lineae.train(resume=tmp_path / "stopped", data=f"{moved}/", num_workers=0)
    assert same_weights(resumed, lineae.train(data=screws, epochs=5, output_dir=tmp_path / "whole", **TINY))

    write_image(moved / "train2017/000000.jpg", np.zeros((96, 96, 3), np.uint8))
    with pytest.raises(lineae.LineaeError, match=r"the data \(moved, train\) has changed"):
        lineae.train(resume=resumed, epochs=6)


KILLED_WHILE_SAVING = """
import os, signal, sys, torch, lineae.cli.__main__ as cli
save = torch.save
def save_or_die(state, file):
    if state["step"] == 6:
        file.write(b"half a state"), file.flush(), os.kill(os.getpid(), signal.SIGKILL)
    save(state, file)
torch.save = save_or_die
cli.main()
"""


def test_a_kill_while_saving_and_a_full_disk_lose_no_epoch(screws, tmp_path):
    words = [*WORDS, "--data", screws, "--output", tmp_path / "run", "--epochs", "3"]
    assert subprocess.run([sys.executable, "-c", KILLED_WHILE_SAVING, *words]).returncode == -signal.SIGKILL
    run = Run(tmp_path / "run")
    assert run.read_state()["step"] == 3

    def small_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))

    words = [sys.executable, "-m", "lineae.cli", "train", "--resume", run.folder]
    full = subprocess.run(words, preexec_fn=small_disk, capture_output=True, text=True)
    assert full.returncode == 2 and "free some space" in full.stderr and run.read_state()["step"] == 3

    lineae.train(resume=run)
    assert same_weights(run, lineae.train(data=screws, epochs=3, output_dir=tmp_path / "whole", **TINY))
    assert [row["step"] for row in run.log] == [3, 6, 9] and not list(run.folder.glob(".draft*"))


def test_two_ranks_one_of_them_with_empty_images(tmp_path):
    def lines_of_second_rank(counts):
        split = read_split(drawn(tmp_path / "bars", counts), "train")
        return Batches([split], TrainConfig().updated(batch_size=2), VARIANTS["a"], rank=1, ranks=2)[0].total_weight

    next(counts for counts in np.eye(4, dtype=int) * 3 if lines_of_second_rank(counts) == 0)
    data = drawn(tmp_path / "bars", [2, 2, 2], "val", seed=1)
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = ["--master-addr", "127.0.0.1", "--master-port", str(free.getsockname()[1])]
    launcher = [Path(sys.executable).with_name("torchrun"), "--nproc-per-node", "2", *address, "-m", "lineae.cli"]
    words = [*WORDS, "recipe=published", "--data", data, "--output", tmp_path / "run", "--epochs", "1"]
    done = subprocess.run(
        [*launcher, *words], capture_output=True, text=True, timeout=300, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    )
    assert done.returncode == 0, done.stderr
    ((row,), run) = Run(tmp_path / "run").log, tmp_path / "run"
    alone = lineae.evaluate(lineae.load(run, backend="torch", device="cpu"), data)
    assert row["validation"]["bars"]["pictures"] == 3 and row["validation"]["bars"]["sap15"] == pytest.approx(
        alone["sap15"]
    )
    assert np.isfinite(row["train"]["total"]) and row["train"]["GradNorm/pg_3"] > 0


def test_bad_data_stops_before_anything_is_written(screws, tmp_path):
    data = shutil.copytree(screws, tmp_path / "screws")
    options = TINY | {"data": data, "output_dir": tmp_path / "run"}
    with pytest.raises(lineae.LineaeError, match="queries"):
        lineae.train(**options, num_queries=2)
    with pytest.raises(lineae.LineaeError, match="no training image has any lines"):
        lineae.train(**options | {"data": drawn(tmp_path / "empty", [0, 0])})
    with pytest.raises(lineae.LineaeError, match="did you mean 'epochs'"):
        lineae.train(**options, epocs=2)
    image = data / "val2017/000001.jpg"
    image.write_bytes(image.read_bytes()[:1000])
    with pytest.raises(lineae.LineaeError, match=r"000001\.jpg"):
        lineae.train(**options)
    assert not (tmp_path / "run").exists()


def test_the_command_refuses_an_option_without_effect(command, screws, tmp_path):
    message = command(*WORDS, "use_dn=false", "--data", screws, "--output", "run", code=2).stderr
    assert "use_dn would have no effect: it works only with recipe=published" in message
    assert not (tmp_path / "run").exists()


def test_a_size_of_height_and_width(screws, tmp_path):
    run = lineae.train(screws, output_dir=tmp_path, max_train_steps=1, **TINY | {"input_size": "64x96"})
    assert read_network(run.best).config.inference.input_size == (64, 96)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "kind"), [("fast", "split"), ("published", "split"), ("fast", "unsplit"), ("fast", "yolo")]
)
def test_a_run_of_format_one_resumes(recipe, kind, screws, tmp_path):
    """The release that defined the format starts a run, and this one ends it with the weights that it would have."""
    archive = subprocess.run(["git", "archive", FORMAT_ONE, "lineae"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("needs the repository's history")
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=tmp_path, check=True)
    data = screws if kind == "split" else drawn(tmp_path / "bars", [2] * 7)
    if kind == "yolo":  # with a test split, which that release validated on
        splits = {"train": read_split(data, "train"), "test": read_split(drawn(data, [2] * 2, "test", 1), "test")}
        write_dataset(splits, data := tmp_path / "yolo", to="yolo-obb")
    options = f"recipe={recipe}", "use_ema=true", "epochs=2", "amp=false"  # releases round BF16 at different places
    words = [sys.executable, "-m", "lineae.cli", *WORDS, *options, "--data", data]
    for ending in (["--output", "whole"], ["--output", "stopped", "--max-train-steps", "4"]):
        subprocess.run([*words, *ending], cwd=tmp_path, check=True, env=os.environ | {"PYTHONPATH": str(tmp_path)})
    assert same_weights(lineae.train(resume=tmp_path / "stopped"), Run(tmp_path / "whole"))


def test_a_diverged_run_stops_and_keeps_its_last_good_state(screws, tmp_path):
    with pytest.raises(lineae.LineaeError, match="no longer finite"):
        lineae.train(data=screws, output_dir=tmp_path, lr=1e30, **TINY)
    assert Run(tmp_path).read_state()["step"] == 0


@pytest.mark.parametrize(("kind", "metric"), [("objects", "sap10"), ("boxes", "ap")])
def test_the_flow_head_through_its_stages(kind, metric, tmp_path):
    data = synthesise(kind, tmp_path / "data", count=4, val_count=2, size=96)
    common = {"data": data, "epochs": 1, "batch_size": 2, "input_size": 96, "device": "cpu"}
    geometry = "box" if kind == "boxes" else "line"
    six = lineae.train(head="flow", geometry=geometry, num_queries=40, output_dir=tmp_path / "six", **common)
    three = lineae.train(stage="h3", init_checkpoint=six, output_dir=tmp_path / "three", **common)
    ranked = lineae.train(stage="quality", init_checkpoint=three, output_dir=tmp_path / "ranked", **common)

    parent, child = (read_network(run.best).state_dict() for run in (three, ranked))
    assert all(torch.equal(parent[name], child[name]) for name in parent) and len(child) > len(parent)
    assert set(json.loads(ranked.completion_file.read_text())["quality"]["p"]) >= {metric}
    detector = lineae.load(ranked, backend="torch", device="cpu", flow_steps=2, quality_exponent=1.0)
    assert detector.config.decoder.dec_layers == 3 and metric in lineae.evaluate(detector, data)
    assert lineae.export(detector, tmp_path / "flow.onnx", preprocess=kind == "boxes")["agreement"] > 0.9
    assert len(lineae.load(tmp_path / "flow.onnx").predict(lineae.SAMPLE, threshold=0)) == 40
