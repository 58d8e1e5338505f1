"""`~` means the home folder in every path, in Python and in the command.

A shell leaves the `~` of `--output=~/a` or `name=~/a` alone, so the command is given every `~` unexpanded here.
"""

import json
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import lineae
from lineae.cli.__main__ import main
from lineae.core.variants import variant_config
from lineae.data import convert as converting
from lineae.data.dataset import evaluation_split
from lineae.data.synthetic import synthesise
from lineae.files import write_json
from lineae.io.images import read_image, write_image
from lineae.models.network import Network
from lineae.study.cards import model_card
from lineae.study.comparison import compare
from lineae.training.run_folder import Run
from lineae.weights.store import read_network, save_weights

pytestmark = pytest.mark.xdist_group("home")
QUICK = {"backend": "torch", "device": "cpu"}
ON_CPU = "--backend torch --device cpu"


@pytest.fixture(scope="module")
def material(tmp_path_factory):
    """A photograph, its labels from another tool, two small data sets, and a small untrained model."""
    folder = tmp_path_factory.mktemp("material")
    write_image(folder / "photos/a.png", read_image(lineae.SAMPLE)[::4, ::4])
    write_image(folder / "backgrounds/a.png", np.full((64, 64, 3), 200, np.uint8))
    (folder / "cutouts").mkdir()
    Image.fromarray(np.pad(np.full((8, 40, 4), 255, np.uint8), ((4, 4), (4, 4), (0, 0)))).save(folder / "cutouts/a.png")
    shape = {"label": "roof", "shape_type": "line", "points": [[10, 20], [90, 20]]}
    write_json(folder / "labelme/a.json", {"imagePath": "a.png", "shapes": [shape]})
    for seed, name in enumerate(("set", "other")):
        synthesise("objects", folder / name, count=2, val_count=2, size=128, seed=seed)
    torch.manual_seed(0)
    network = Network(variant_config("a", input_size=128, num_queries=100))
    save_weights(network, folder / "m.safetensors")
    torch.save(network.backbone.core.state_dict(), folder / "backbone.pth")
    return folder


@pytest.fixture(autouse=True)
def home(material, tmp_path, monkeypatch):
    """The home folder. Each test works in another folder, which has to stay empty."""
    home, elsewhere = shutil.copytree(material, tmp_path / "home"), tmp_path / "elsewhere"
    elsewhere.mkdir()
    monkeypatch.chdir(elsewhere)
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(home))
    yield home
    assert not list(elsewhere.iterdir()) and not list(home.rglob("~"))


def missing(*names):
    return [name for name in names if not (Path.home() / name).exists()]


def run(line):
    assert main(shlex.split(line)) == 0, line


def test_predicting(home):
    detector = lineae.load("~/m.safetensors", **QUICK)
    lines = detector.predict("~/photos/a.png", threshold=0)
    lines.save("~/out/a.json")
    lines.save(Path("~/out/a.png"))
    assert not missing("out/a.json", "out/a.png")
    for source in ("~/photos", "~/photos/*.png", ["~/photos/a.png"]):
        assert [Path(lines.source) for lines in detector.stream(source)] == [home / "photos/a.png"]
    for source in ("~/photos/a.png", home / "photos/a.png"):
        for target in ("~/photos/a.png", home / "photos/a.png"):
            with pytest.raises(lineae.LineaeError, match="is the source"):
                detector.predict(source).save(target)

    sources = "~/photos --input ~/backgrounds/*.png"
    run(f"predict {sources} --model ~/m.safetensors --output=~/drawn --json ~/a.jsonl {ON_CPU}")
    assert len(list((home / "drawn").iterdir())) == len((home / "a.jsonl").read_text().splitlines()) == 2


def test_evaluating():
    detector = lineae.load("~/m.safetensors", **QUICK)
    report = lineae.evaluate(detector, "~/set", plot="~/pr.png", render_dir="~/renders")
    write_json("~/reports/a.json", report)
    assert set(lineae.evaluate(detector, ["~/set", "second=~/other"])["datasets"]) == {"set", "second"}
    assert set(lineae.evaluate(detector, {"mine": "~/set"})["datasets"]) == {"mine"}
    assert not missing("pr.png", "renders/set", "reports/a.json")

    evaluation = f"eval --model ~/m.safetensors --data mine=~/set --render-count 1 {ON_CPU}"
    run(f"{evaluation} --json ~/b.json --plot ~/b.png")
    run(f"{evaluation} --render-output-dir ~/chosen")
    assert not missing("b.json", "b.png", "b_renders/mine", "chosen/mine")


def test_data_sets(home, monkeypatch):
    made = synthesise("objects", "~/made", 1, 1, 128, cutouts="~/cutouts", backgrounds="~/backgrounds")
    assert made == home / "made" and len(evaluation_split("~/made")) == 1
    converting.convert("~/labelme", "~/converted", image_dir="~/photos")
    with pytest.raises(lineae.LineaeError, match="not an empty folder"):
        converting.convert("~/labelme", "~/converted", image_dir="~/photos")

    run("data synth objects --count 1 --val-count 1 --size 128 --output ~/b --cutouts ~/cutouts --backgrounds ~/photos")
    run("data convert ~/labelme --image-dir ~/photos --output ~/c")
    run("data check ~/set --data second=~/other")
    run("data render ~/set --output ~/d")
    run(f"data label ~/photos --model ~/m.safetensors --threshold 0 --output ~/e {ON_CPU}")
    archive = Path(shutil.make_archive(home / "york", "zip", home / "set"))
    entry = {"urls": [archive.as_uri()], "file": archive.name}
    monkeypatch.setattr(converting, "manifest", lambda: {"datasets": {"york": entry}})
    monkeypatch.setenv("LINEAE_CACHE", "~/cache")
    run("data get york --output ~/f")
    assert not missing(
        "converted/train2017", "b/val2017", "c/train2017", "d", "e/train2017", "f/york_processed", "cache"
    )


def test_weights(home, capsys):
    save_weights(read_network("~/m.safetensors"), "~/copy.safetensors")
    run("weights convert ~/copy.safetensors --output ~/half.safetensors --half")
    assert main(["weights", "convert", "~/half.safetensors", "--output", "~/m.safetensors"]) == 2  # it exists
    shutil.copy(home / "backbone.pth", home / "PPHGNetV2_B0_stage1.pth")
    assert main(["weights", "check", "~"]) == 1 and "PPHGNetV2_B0_stage1.pth: wrong" in capsys.readouterr().out


def test_exporting():
    lineae.export("~/m.safetensors", "~/a.onnx", data="~/set")
    assert len(lineae.load("~/a.onnx", device="cpu").predict("~/photos/a.png", threshold=0)) > 0
    run("export --model ~/m.safetensors --output ~/b.onnx --data ~/set --report ~/b.json")
    assert not missing("a.onnx", "b.onnx", "b.json")


def test_benchmarking():
    report = lineae.benchmark("~/m.safetensors", warmup=1, iterations=1, repeats=1, batch_sizes=(), **QUICK)
    assert len(report["models"]) == 1
    protocol = "--warmup 1 --iterations 1 --repeats 1 --skip-memory --batch-sizes"
    files = "--json ~/b.json --csv ~/b.csv --plot ~/b.png"
    run(f"benchmark ~/m.safetensors --model ~/m.safetensors@torch {protocol} {files} {ON_CPU}")
    assert not missing("b.json", "b.csv", "b.png")


def test_training_and_reporting(home):
    (home / "run.toml").write_text('batch_size = 2\nnum_workers = 0\ndevice = "cpu"\nval_data = ["~/other"]\n')
    options = {"output_dir": "~/runs/a", "init_checkpoint": "~/m.safetensors", "config": "~/run.toml", "epochs": 2}
    from_backbone = {"variant": "a", "input_size": 128, "backbone_weights": "~/backbone.pth", "max_train_steps": 1}
    lineae.train("~/set", max_train_steps=1, **options)
    assert lineae.train(resume="~/runs/a").best == Run("~/runs/a").best == home / "runs/a/best.safetensors"
    monitor = lineae.widgets.monitor("~/runs/a")
    assert "complete" in monitor.status.value
    monitor.close()

    training = "train --data mine=~/set --val-data ~/other --config ~/run.toml --output ~/runs/b --epochs 2"
    start = "--variant a --input-size 128 --init-backbone-checkpoint ~/m.safetensors"
    teacher = "distill_teacher_checkpoint=~/m.safetensors distill_teacher_cache_dir=~/taught"
    run(f"{training} {start} --max-train-steps 1 --options {teacher} distill_allow_unqualified_teacher=True")
    run("train --resume ~/runs/b")
    lineae.train("~/set", **options | {"output_dir": "~/runs/c", "init_checkpoint": None}, **from_backbone)

    for name in "ab":
        run(f"eval --model ~/runs/{name} --data ~/other --json ~/reports/{name}.json {ON_CPU}")
    assert "sap10" in model_card("~/runs/a", compare(["~/reports"]))
    run("study report ~/reports --output ~/study")
    run("study card --model ~/runs/a --study ~/study/study.json --output ~/card.md")
    assert not missing("runs/b/best.safetensors", "taught", "study/study.json", "card.md")


def test_studies(home, capsys):
    run(f"eval --model ~/m.safetensors --data ~/set --json ~/baseline.json {ON_CPU}")
    better = json.loads((home / "baseline.json").read_text())
    better["datasets"]["set"]["sap10"] = better["sap10"] = 99
    write_json("~/candidate.json", better)
    reports = "--candidate-metrics ~/candidate.json --baseline-metrics ~/baseline.json"
    models = "--candidate ~/m.safetensors --baseline-checkpoint ~/m.safetensors"
    run(f"study qualify {reports} {models} --output ~/t.safetensors")

    options = (
        "--variant a --device cpu --warmup 1 --iterations 1 --options input_size=128 batch_size=2 pretrained=False"
    )
    run(f"study profile --data ~/set --json ~/profile.json {options} num_workers=0")
    run("study profile --compare ~/profile.json ~/profile.json")
    assert not missing("t.safetensors", "profile.json")

    capsys.readouterr()
    run("study plan --data ~/set --eval-data second=~/other --teacher ~/m.safetensors --output-root ~/study")
    assert f"--output {home}/study/" in capsys.readouterr().out


def test_widgets(home):
    model = lineae.load("~/m.safetensors", **QUICK)
    views = [
        lineae.widgets.browse("~/set"),
        lineae.widgets.explore("~/set", model),
        lineae.widgets.inside("~/photos/a.png", "~/m.safetensors"),
        annotator := lineae.widgets.annotate("~/photos", "~/mine", model=model),
    ]
    annotator.act(lambda: annotator.editor.draw([1, 1, 20, 20]))
    annotator.act(annotator.finish)
    assert [view.error.value for view in views] == [""] * 4 and not missing("mine/annotations/lines_train2017.json")

    write_json("~/mine/edits/session.json", {"format": 3})
    with pytest.raises(lineae.LineaeError, match="upgrade lineae"):
        lineae.widgets.annotate("~/photos", "~/mine", model=model)
