"""`lineae predict`, `eval` and `benchmark`, as users run them."""

import json
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import lineae
from lineae.data.formats.layout import annotation_file, image_folder, write_coco
from lineae.data.split import Labels, Record, Split
from lineae.geometry.segments import nearest
from lineae.io.images import read_image, write_image
from lineae.io.sources import read_frames
from lineae.io.video_writer import VideoWriter


def records(path):
    return [json.loads(row) for row in path.read_text().splitlines()]


def test_a_second_prediction_loads_no_torch(command, tmp_path):
    command("predict", lineae.SAMPLE, "--device", "cpu")
    program = "import sys, lineae.cli.__main__ as cli; cli.main(); print(*sys.modules)"
    words = [sys.executable, "-c", program, "predict", lineae.SAMPLE, "--device", "cpu"]
    modules = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True, check=True).stdout.split()
    assert "cv2" in modules and not {"torch", "matplotlib", "openvino_telemetry"} & set(modules)
    assert sorted(path.name for path in (tmp_path / "output").iterdir()) == ["sample_lines.jpg", "sample_lines_2.jpg"]


def test_a_folder_of_awkward_files(command, tmp_path):
    (folder := tmp_path / "фото").mkdir()
    photo, sideways = Image.fromarray(read_image(lineae.SAMPLE)), Image.Exif()
    sideways[0x0112] = 6
    photo.save(folder / "plain.png")
    photo.rotate(90, expand=True).save(folder / "phone.PNG", exif=sideways)
    photo.convert("CMYK").save(folder / "print é.tif")
    (folder / "half.jpg").write_bytes(lineae.SAMPLE.read_bytes()[:30_000])
    (folder / "notes.txt").write_text("not an image")

    done = command("predict", folder, "--json", "out.jsonl", "--output", "drawn", code=1)
    assert "half.jpg" in done.stderr and len(list((tmp_path / "drawn").iterdir())) == 3
    first, *others = ({**record, "source": None} for record in records(tmp_path / "out.jsonl"))
    assert others == [first] * 2 and (first["width"], first["height"]) == (640, 427) and len(first["lines"]) > 20
    assert set(first) == {"source", "width", "height", "lines", "scores", "classes", "class_names"}


def test_a_video_keeps_its_rate(command, tmp_path):
    writer = VideoWriter(tmp_path / "clip.mp4", fps=12)
    for shift in range(6):
        writer.write(read_image(lineae.SAMPLE)[:400, shift : shift + 400])
    writer.close()
    command("predict", "clip.mp4", "--json", "out.jsonl", "--output", ".", "--max-lines", 7)
    assert [(row["frame"], len(row["lines"])) for row in records(tmp_path / "out.jsonl")] == [(n, 7) for n in range(6)]
    assert [frame.fps for frame in read_frames([tmp_path / "clip_lines.mp4"], pytest.fail)] == [12] * 6


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--model", "nothing.pth"], "nothing.pth: no such model file"),
        (["--model", "junk.pth"], "junk.pth: is not a"),
        (["--device", "cuda:99"], "cuda:99 was asked for"),
        (["--score-threshold", "30"], "from 0 to 1"),
        (["--backend", "openvin"], "did you mean 'openvino'"),
        (["--output", "junk.pth"], "cannot be written"),
    ],
)
def test_a_mistake_is_one_line(words, cause, command, tmp_path):
    (tmp_path / "junk.pth").write_text("<html>Not found</html>")
    message = command("predict", lineae.SAMPLE, *words, code=2).stderr.splitlines()[-1]
    assert message.startswith("lineae: ") and cause in message


def test_eval_writes_its_report_plot_and_renders(command, tmp_path):
    rgb, sides = np.full((300, 400, 3), 220, np.uint8), [[80, 60, 320, 60], [80, 240, 320, 240]]
    rgb[60:240, 80:320], sides = 60, [*sides, [80, 60, 80, 240], [320, 60, 320, 240]]
    assert nearest(np.array(sides), lineae.load().predict(rgb).xyxy)[1].max() < 30
    root = tmp_path / "box"
    write_image(path := image_folder(root, "val") / "box.png", rgb)
    write_coco(Split.of([Record(path, (400, 300), Labels.of(sides))], root), annotation_file(root, "val"), path.parent)

    done = command("eval", "--dataset", "mine=box", "--json", "r.json", "--plot", "pr.png", "--render-count", 5)
    assert json.loads((tmp_path / "r.json").read_text())["sap10"] == 100 and "100.00" in done.stdout
    assert read_image(tmp_path / "r_renders/mine/00_box.png").shape == (300, 800, 3) and (tmp_path / "pr.png").exists()
    assert "sap10" not in command("eval", "--data", "box", "--render-only").stdout


def test_benchmark_writes_its_table(command, tmp_path):
    command("benchmark", "--iterations", 3, "--warmup", 1, "--batch-sizes", "--json", "b.json", "--csv", "b.csv")
    (row,) = json.loads((tmp_path / "b.json").read_text())["models"]
    assert 0 < row["p50_ms"] <= row["p95_ms"] and row["peak_mb"] > 10 and row["parameters"] < 4e6
    assert (tmp_path / "b.csv").read_text().startswith("name,backend,precision,p50_ms")
