"""Labels in and out: every format gives back what was drawn, accounts for the rest, and survives damage."""

import json
import re
from collections import Counter

import numpy as np
import pytest
from label_files import NAMES, TOOLS, WITHOUT_CLASSES, label_studio, labelme, text, write_source, yolo
from PIL import Image

import lineae
from lineae.cli.__main__ import main
from lineae.data.convert import convert
from lineae.data.dataset import read_dataset
from lineae.geometry.segments import nearest

each_tool = pytest.mark.parametrize("tool", TOOLS, ids=lambda tool: tool.__name__)


def assert_holds(data, parts, kinds=("line", "box"), classes=(*NAMES, "line")):
    assert list(data.splits) == list(parts)
    for part, images in parts.items():
        split = data.splits[part]
        assert [record.path.stem for record in split] == list(images)
        for record, shapes in zip(split, images.values()):
            for kind, labels in zip(kinds, (record.labels, record.ignored)):
                expected = [shape for shape in shapes if shape.kind == kind and shape.name in classes]
                np.testing.assert_allclose(
                    labels.lines.reshape(-1, 2, 2), np.reshape([s.ends for s in expected], (-1, 2, 2)), atol=0.01
                )
                names = [split.class_names[n] if n >= 0 else shape.name for n, shape in zip(labels.classes, expected)]
                assert names == [shape.name for shape in expected]


def label_files(root):
    return [path for path in sorted(root.rglob("*")) if path.is_file() and path.suffix != ".png"]


@each_tool
@pytest.mark.parametrize("seed", range(4))
def test_everything_is_in_the_result_or_in_the_report(tool, seed, tmp_path):
    parts = write_source(tool, tmp_path, seed)
    text(tmp_path / "settings.json", '{"images": "all", "shapes": 3, broken')
    Image.new("L", (8, 8)).save(tmp_path / "logo.png")
    chosen = [] if seed % 2 else ["line"] if tool in WITHOUT_CLASSES else [parts["train"]["im0"][0].name]
    data = read_dataset(tmp_path, classes=chosen)
    assert_holds(data, parts, classes=chosen or (*NAMES, "line"))

    shapes = [shape for images in parts.values() for shapes in images.values() for shape in shapes]
    counted = Counter(data.report.kept)
    for (thing, _), count in data.report.left_out.items():
        counted[thing] += count
    there = {
        "shape": len(shapes),
        "image": len(list(tmp_path.rglob("*.png"))),
        "label file": len(label_files(tmp_path)),
    }
    assert counted == there and "logo.png" in str(data.report) and "settings.json" in str(data.report)
    assert data.report.kept["shape"] == sum(len(split.labels.lines) for split in data.splits.values())
    assert data.report.kept["image"] == sum(map(len, data.splits.values()))
    if not chosen and tool not in (*WITHOUT_CLASSES, label_studio):
        assert data.splits["val"].class_names == tuple(NAMES)


@pytest.mark.parametrize("to", ["lineae", "labelme", "cvat", "yolo-obb"])
def test_what_is_written_reads_back(to, tmp_path):
    parts = write_source(labelme, tmp_path / "source", seed=5)
    convert(tmp_path / "source", tmp_path / "written", to=to)
    data = read_dataset(tmp_path / "written")
    assert_holds(data, parts, kinds=["line"] if to == "yolo-obb" else ["line", "box"])
    assert data.splits["test"].class_names == tuple(NAMES)
    assert {thing for thing, _ in data.report.left_out} <= {"shape"}


@pytest.mark.parametrize("to", ["labelme", "cvat", "yolo-obb"])
def test_class_names_stay_text(to, tmp_path):
    names = ["no", "<b a='1'> & \"x\"", "a: [b", "007"]
    Image.new("L", (50, 50)).save(tmp_path / "a.png")
    text(tmp_path / "labels.txt", "\n".join(names))
    text(
        tmp_path / "a.json",
        {"shapes": [{"label": name, "points": [[1, 2], [30, 4]], "shape_type": "line"} for name in names]},
    )
    convert(tmp_path, tmp_path / "written", to=to)
    split = read_dataset(tmp_path / "written").splits["train"]
    assert [split.class_names[kind] for kind in split.labels.classes] == list(split.class_names) == names


@each_tool
def test_files_as_windows_saves_them(tool, tmp_path):
    parts = write_source(tool, tmp_path, seed=1)
    for file in (file for file in label_files(tmp_path) if file.suffix not in (".npz", ".mat")):
        file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n") + b"\r\n")
    for image in list(tmp_path.rglob("*.png")):
        image.rename(image.with_suffix(".PNG"))
    assert_holds(read_dataset(tmp_path), parts)


@each_tool
def test_the_way_to_a_source_makes_no_difference(tool, tmp_path, monkeypatch):
    write_source(tool, tmp_path / "source", seed=3)
    (tmp_path / "link").symlink_to(tmp_path / "source")
    expected = read_dataset(tmp_path / "source")
    monkeypatch.chdir(tmp_path / "source")
    for way in (".", "../source", "../link", "train/.."):
        assert read_dataset(way).report == expected.report
    assert read_dataset("val").splits["val"].paths == expected.splits["val"].paths


ODD_VALUES = [
    "null",
    "true",
    "[]",
    "{}",
    '""',
    '"x"',
    "-1",
    "0",
    "1e308",
    "NaN",
    "9" * 30,
    "[[]]",
    '"\\u0000"',
    '"../.."',
    "",
]


def damaged(content, rng):
    tokens = list(re.finditer(rb'"[^"]*"|[-\w.]+|\[[^][]*\]', content))
    (start, end), other = tokens[rng.integers(len(tokens))].span(), tokens[rng.integers(len(tokens))][0]
    odd = ODD_VALUES[rng.integers(len(ODD_VALUES))].encode()
    replacement = [odd, odd, odd, b'"%s"' % odd.strip(b'"'), other, rng.bytes(end - start), None][rng.integers(7)]
    return content[:start] if replacement is None else content[:start] + replacement + content[end:]


@each_tool
@pytest.mark.parametrize("count", [40, pytest.param(1000, marks=pytest.mark.slow)])
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_damaged_file_gives_a_result_or_one_line(tool, count, tmp_path):
    write_source(tool, tmp_path / "source", seed=2)
    files, rng, refused = label_files(tmp_path / "source"), np.random.default_rng(count), 0
    for attempt in range(count):
        content = (file := files[rng.integers(len(files))]).read_bytes()
        file.write_bytes(damaged(content, rng))
        try:
            convert(
                tmp_path / "source", tmp_path / str(attempt), to=("lineae", "cvat", "yolo-obb", "labelme")[attempt % 4]
            )
            read_dataset(tmp_path / str(attempt))
        except lineae.LineaeError as error:
            refused += 1
            lists_classes = file.parent.name == "source"  # then the fault shows in the files that depend on it
            assert file.name in str(error) or lists_classes, (file.read_bytes(), error)
            assert not (tmp_path / str(attempt)).exists()
        file.write_bytes(content)
    assert refused


def test_a_score_is_never_taken_on_training_images_unasked(tmp_path, capsys):
    write_source(yolo, tmp_path / "source", seed=7)
    (tmp_path / "source/data.yaml").write_text(f"train: [train, val]\ntest: test\nnames: {NAMES}")
    small = {"input_size": 64, "num_queries": 50, "steps": 1, "batch_size": 2, "validation_render_count": 0}
    run = lineae.train(tmp_path / "source", output_dir=tmp_path / "run", **small)
    assert "ignore region" in capsys.readouterr().err
    detector = lineae.load(run, backend="torch")
    assert detector.class_names == tuple(NAMES) and not detector.config.inference.refine
    report = lineae.evaluate(detector, tmp_path / "source")
    assert (
        report["datasets"]["source"]["split"] == "held-out"
        and "held-out" in str(report)
        and "ignore region" in str(report)
    )
    assert lineae.evaluate(detector, tmp_path / "source", split="test")["datasets"]["source"]["split"] == "test"

    write_source(yolo, tmp_path / "other", seed=8)
    with pytest.raises(lineae.LineaeError, match="--split train"):
        lineae.evaluate(detector, tmp_path / "other/train")


ROD = [[20, 100, 140, 30]]
CASES = {  # the number of images in each split, and the lines of the last
    "yolo_pose": ([1], [*ROD, [30, 20, 120, 40], [100, 15, 60, 105]]),
    "yolo_split_lists": ([3, 2, 1], None),
    "yolo_stray_pictures": ([2, 1], None),
    "yolo_orphan_labels": ([1], None),
    "yolo_data_yaml/data.yaml": ([2, 1], None),
    "labelme_number_label": ([4], None),
    "cvat_task_folders": ([2, 2, 2], None),
    "cvat_same_frame_names": ([2, 2, 2], None),
    "labelme_renamed": ([1], ROD),
    "xany_rotation": ([1], ROD),
    "dota_labeltxt": ([1], ROD),
    "coco_rotated": ([1], [[36.7, 35, 123.3, 85]]),
    "coco_endpoints_mixed": ([2, 1], [[10, 20, 60, 50], [30, 60, 100, 20]]),
}


@pytest.mark.parametrize("name", CASES)
def test_converting_known_cases(name, shared, tmp_path):
    counts, lines = CASES[name]
    convert(shared / "cases/labels" / name, tmp_path / "new", val_share=0)
    splits = list(read_dataset(tmp_path / "new").splits.values())
    assert list(map(len, splits)) == counts
    if lines:
        assert (
            len(splits[-1].labels.lines) == len(lines)
            and nearest(np.array(lines), splits[-1].labels.lines)[1].max() < 0.01
        )


@pytest.mark.parametrize(
    ("name", "status", "message"),
    [
        ("false_twins", 0, "no faults found"),
        ("yolo_names_reversed", 1, "data.yaml: its names"),
        ("labelme_exif_advice", 1, "a.json: says 120x160"),
        ("coco_fractions", 1, "look like fractions"),
        ("coco_mostly_outside", 1, "18 of the 30 lines miss their images"),
        ("coco_empty_val", 1, "has no labelled lines"),
    ],
)
def test_checking_known_cases(name, status, message, shared, capsys):
    assert bool(main(["data", "check", str(shared / "cases/labels" / name)])) == status
    assert message in "".join(capsys.readouterr())


def test_real_roboflow_exports(shared):
    bolts, pens = (read_dataset(shared / "data" / name).splits for name in ("bolts", "pens"))
    assert [len(split) for split in (*bolts.values(), *pens.values())] == [225, 15, 102, 9, 4]
    assert bolts["val"].class_names == ("Bolt", "Bottle", "Washer")
    regions = [len(part.lines) for split in bolts.values() for part in split.regions.values()]
    assert (sum(regions), len(regions)) == (498, 203)


def test_real_label_files(shared, tmp_path):
    files = shared / "data/labelfiles"
    data = read_dataset(files / "labelme")
    assert [len(record.labels.lines) for record in data.splits["train"]] == [14 + 14 + 2 + 2, 1 + 2]
    assert "2 shapes: rectangle" in str(data.report)

    hawp = json.loads((files / "hawp/wireframe_test.json").read_text())
    for name, *size in [
        ("img0.jpg", 8, 8),
        ("img1.jpg", 10, 10),
        *((e["filename"], e["width"], e["height"]) for e in hawp),
    ]:
        Image.new("L", size).save(tmp_path / name)
    task = read_dataset(files / "cvat/for_images_export_task_train.xml", image_dir=tmp_path)
    assert task.splits["train"].labels.lines.tolist() == [[1, 2, 3, 4], [3, 4, 5, 6], [5, 6, 7, 8]]
    project = read_dataset(files / "cvat/for_images_export_project_annotations.xml", image_dir=tmp_path)
    assert list(project.splits) == ["train", "val", "test"]
    same_image = read_dataset(shared / "data/wireframe_dev").splits["val"][0]
    first = read_dataset(files / "hawp", image_dir=tmp_path).splits["test"][0]
    assert nearest(same_image.labels.lines, first.labels.lines)[1].max() < 0.01
