"""The annotator saves exactly what was drawn. `test_jupyterlab.py` checks the same through a browser."""

import copy
import json
import shutil

import numpy as np
import pytest
from label_files import labelme, write_source, yolo

import lineae
from lineae.data.annotating.editor import ProposalSource
from lineae.data.annotating.split_file import Line
from lineae.data.dataset import read_dataset
from lineae.data.synthetic import synthesise
from lineae.io.images import write_image
from lineae.widgets import annotate

SIDE, IMAGES = 200, 4
PROPOSED = [(20.0, 190.0, 180.0, 190.0), (190.0, 20.0, 190.0, 180.0)]  # away from where the tests draw


@pytest.fixture
def photos(tmp_path):
    for number in range(IMAGES):
        write_image(tmp_path / f"photos/{number % 2}/{number}.png", np.full((SIDE, SIDE, 3), number, np.uint8))
    return tmp_path / "photos"


def press(widget, *keys):
    for key in keys:
        widget.canvas.hear({"kind": "key", "key": key})


def draw(widget, xyxy):
    widget.canvas.hear({"kind": "draw", "start": list(xyxy[:2]), "point": list(xyxy[2:])})


def pick(widget, lines):
    widget.canvas.hear({"kind": "pick", "lines": list(lines), "adds": False})


def saved(folder):
    """For each image in the data set, its lines with their class names."""
    splits = read_dataset(folder).splits if (folder / "annotations").exists() else {}
    assert all((split.labels.scores == 1).all() and not split.model_labelled for split in splits.values())
    return {
        (part, record.path.name): {
            (tuple(xyxy), split.class_names[kind])
            for xyxy, kind in zip(record.labels.lines.tolist(), record.labels.classes)
        }
        for part, split in splits.items()
        for record in split
    }


class Plain:
    """What should be saved, kept in the simplest way: a copy of everything for each step of undo."""

    def __init__(self):
        self.images = [{"lines": {}, "proposed": set(PROPOSED), "done": False} for _ in range(IMAGES)]
        self.names, self.kind, self.index, self.past, self.future = ["roof", "rail"], 0, 0, [], []

    def edit(self):
        self.past.append((self.index, copy.deepcopy(self.images)))
        self.future.clear()
        return self.images[self.index]

    def revert(self, source, target):
        if source:
            self.index, images = source.pop()
            target.append((self.index, self.images))
            self.images = images

    def finish(self):
        if not self.images[self.index]["done"]:
            self.edit().update(done=True, proposed=set())
        later = (index % IMAGES for index in range(self.index + 1, self.index + 1 + IMAGES))
        self.index = next((index for index in later if not self.images[index]["done"]), self.index)

    def saved(self):
        return {
            ("train", f"{number}.png"): {(xyxy, self.names[kind]) for xyxy, kind in image["lines"].items()}
            for number, image in zip((0, 2, 1, 3), self.images)
            if image["done"]
        }


def random_step(widget, plain, rng):
    image, action = (
        plain.images[plain.index],
        rng.choice(["draw"] * 4 + [*"12axoezzy", "enter", "enter", "delete", "r", "move", "turn", "rename"]),
    )
    chosen = [xyxy for xyxy in image["lines"] if rng.random() < 0.5]
    if action == "draw":
        draw(widget, xyxy := tuple(rng.integers(0, 600, 4) / 4))
        plain.edit()["lines"][xyxy] = plain.kind
    elif action == "move" and chosen:
        widget.canvas.hear(
            {"kind": "move", "line": chosen[0], "end": 1, "point": (point := list(rng.integers(0, 600, 2) / 4))}
        )
        lines = plain.edit()["lines"]
        lines[(*chosen[0][:2], *point)] = lines.pop(chosen[0])
    elif action in ("delete", "r") and chosen:
        pick(widget, chosen)
        press(widget, action)
        kept = {xyxy: kind for xyxy, kind in plain.edit()["lines"].items() if xyxy not in chosen}
        image["lines"] = kept | dict.fromkeys(chosen if action == "r" else [], plain.kind)
    elif action == "turn":
        widget.listing.value = plain.index = int(rng.integers(IMAGES))
    elif action == "rename":
        widget.name.value = plain.names[plain.kind] = f"name {rng.integers(10**6)}"
        widget.act(widget.rename_class)
    elif action in ("1", "2"):
        pick(widget, chosen)
        press(widget, action)
        plain.kind = int(action) - 1
    elif action in "axoezy" or action == "enter":
        press(widget, action)
        if action in "ax" and image["proposed"]:
            plain.edit()["lines"] |= dict.fromkeys(image["proposed"] if action == "a" else [], plain.kind)
            image["proposed"] = set()
        elif action == "o" and image["done"]:
            plain.edit()["done"] = False
        elif action == ("enter" if image["lines"] else "e"):
            plain.finish()
        elif action in "zy":
            plain.revert(*(plain.past, plain.future)[:: 1 if action == "z" else -1])


@pytest.mark.parametrize("seed", range(5))
def test_random_edits_against_a_plain_model(seed, photos):
    rng, plain = np.random.default_rng(seed), Plain()
    for _ in range(3):  # each time as after a restart of the kernel
        widget = annotate(photos, photos / "mine", classes=["roof", "rail"])
        widget.editor.proposer = ProposalSource("plain", lambda rgb: [Line(xyxy, None, 0.5) for xyxy in PROPOSED])
        widget.threshold.value, plain.kind, plain.past, plain.future = 0.3, 0, [], []
        for _ in range(60):
            random_step(widget, plain, rng)
            assert saved(photos / "mine") == plain.saved() and widget.editor.index == plain.index
            assert not widget.error.value or "confirmed" in widget.error.value
            assert {line.xyxy for line in widget.editor.shown} == {
                *plain.images[plain.index]["lines"],
                *plain.images[plain.index]["proposed"],
            }
    assert len(widget.editor.items) == IMAGES and widget.store.class_names == plain.names


def test_two_notebooks_keep_each_others_lines(photos, tmp_path):
    first, second = (annotate(photos, tmp_path / "mine", classes="roof") for _ in range(2))
    draw(first, (1, 1, 50, 50))
    draw(second, (2, 2, 60, 9))
    press(first, "enter")
    draw(second, (3, 3, 70, 9))
    draw(second, (4, 4, 80, 9))
    press(second, "z")
    assert saved(tmp_path / "mine") == {
        ("train", "0.png"): {(xyxy, "roof") for xyxy in [(1, 1, 50, 50), (2, 2, 60, 9), (3, 3, 70, 9)]}
    }


@pytest.mark.parametrize(("tool", "in_place"), [(labelme, False), (yolo, False), (None, False), (None, True)])
def test_correcting_a_set_keeps_all_of_it(tool, in_place, tmp_path):
    source = tmp_path / "source"
    write_source(tool, source, seed=7) if tool else synthesise("objects", source, count=3, val_count=2, size=96)
    before = read_dataset(source).splits
    write_image(before["val"][0].path.with_name("later.png"), np.zeros((50, 50, 3), np.uint8))
    output = source if in_place else tmp_path / "copy"

    widget = annotate(source, output)
    widget.listing.value = len(before["train"])
    draw(widget, (1, 2, 30, 40))
    assert widget.editor.states() == ["done"] * sum(map(len, before.values())) + ["unseen"]
    after = read_dataset(output).splits
    for part, split in before.items():
        assert after[part].class_names == split.class_names and len(after[part]) == len(split)
        for number, (old, new) in enumerate(zip(split, after[part])):
            added = [[1, 2, 30, 40]] if (part, number) == ("val", 0) else []
            assert np.allclose(new.labels.lines, [*old.labels.lines, *added], atol=2e-3)
            assert np.allclose(new.ignored.lines, old.ignored.lines, atol=2e-3)

    widget = annotate(source, output)
    press(widget, "n", "e")
    assert saved(output)["val", "later.png"] == set() and len(saved(output)) == len(
        annotate(source, output).editor.items
    )


def test_labels_that_a_model_made_stay_until_they_are_looked_at(photos, tmp_path):
    rows = [
        {"source": str(path), "width": SIDE, "height": SIDE, "lines": PROPOSED, "scores": [0.9, 0.1], "classes": [0, 0]}
        for path in sorted(photos.glob("0/*"))
    ]
    (tmp_path / "draft.jsonl").write_text("\n".join(map(json.dumps, rows)))
    widget = annotate(tmp_path / "draft.jsonl", tmp_path / "mine")
    press(widget, "a", "enter")
    assert widget.editor.states() == ["done", "model-labelled"]
    assert np.allclose(read_dataset(tmp_path / "mine").splits["train"].labels.scores, [1, 0.9, 0.1])
    press(widget, "z", "z")
    assert widget.editor.states() == ["model-labelled"] * 2 and len(widget.editor.entry.lines) == 2


def test_edits_of_format_one_rejoin_their_set(tmp_path):
    """That release saved one corrected validation image alone, as a training image."""
    source, output = synthesise("objects", tmp_path / "source", count=2, val_count=2, size=96), tmp_path / "mine"
    (output / "train2017").mkdir(parents=True), (output / "edits").mkdir()
    shutil.copy(source / "val2017/000001.jpg", output / "train2017/000001_0123abcd.jpg")
    edit = {"picture": "000001_0123abcd.jpg", "size": [96, 96], "exif": False}
    edit |= {"lines": [[1, 2, 30, 40]], "scores": [1], "classes": ["screw"]}
    (output / "edits/0123abcd0123abcd.json").write_text(json.dumps(edit))
    assert len(annotate(source, output).editor.items) == 4
    assert saved(output).keys() == saved(source).keys() and saved(output)["val", "000001.jpg"] == {
        ((1, 2, 30, 40), "screw")
    }


def test_what_cannot_be_done_is_refused_and_loses_nothing(photos, tmp_path):
    write_source(labelme, tmp_path / "theirs", seed=0)
    for source, output, message in [("theirs", "theirs", "in place"), ("photos", "theirs", "not an empty folder")]:
        with pytest.raises(lineae.LineaeError, match=message):
            annotate(tmp_path / source, tmp_path / output)

    (photos / "0/2.png").write_text("damaged")
    widget = annotate(photos, tmp_path / "mine", classes="roof")
    press(widget, "arrowright")
    assert "2.png" in widget.error.value and not widget.canvas.rows
    draw(widget, (1, 1, 2, 2))
    assert "cannot be labelled" in widget.error.value and not (tmp_path / "mine").exists()
    press(widget, "n", "e")
    assert saved(tmp_path / "mine") == {("train", "1.png"): set()}
