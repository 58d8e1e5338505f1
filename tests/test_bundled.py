"""The bundled model does what its card says, and its recipe runs."""

import json
import os
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest
from safetensors.numpy import load_file

import lineae
from lineae.core import sha256
from lineae.data.augment import warp
from lineae.data.dataset import evaluation_split
from lineae.evaluation.measures import length_near
from lineae.evaluation.metrics import SapEvaluator, match
from lineae.geometry.segments import lengths, nearest, project
from lineae.runtime.agreement import agreement, sample_images
from lineae.runtime.prebuilt import prebuilt_file
from lineae.weights.downloads import BUNDLED

RECIPE = Path(__file__).parent.parent / "recipes/bundled.toml"
SCORES = {384: (59.6, 28.0), 512: (64.6, 30.0), 640: (66.1, 30.6), 768: (65.8, 30.0)}


@pytest.fixture(scope="module")
def detector():
    return lineae.load(device="cpu")


def sap10(detector, images):
    """Of pairs of an image and its true lines in pixels."""
    matches = []
    for rgb, truth in images:
        found = next(detector.detect([rgb]))
        matches.append(match(found.lines, found.scores, truth / np.array(rgb.shape[1::-1] * 2)))
    return SapEvaluator(matches).sap()


def turned(rgb, labels, degrees):
    """The largest middle square that stays inside the image at every angle."""
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    linear = np.array([[cos, -sin], [sin, cos]]) / np.sqrt(2)
    rgb, labels = warp(rgb, labels, np.block([[linear, 0.5 - linear.sum(1, keepdims=True) / 2], [0, 0, 1]]), 512, 512)
    return rgb, labels.lines


def on_paper(lines, width, height, thickness=2, smooth=True):
    """Drawn by OpenCV, and so not by the generator that the model learnt from."""
    paper, ends = np.full((height, width, 3), 255, np.uint8), np.array(lines).astype(int)
    for x1, y1, x2, y2 in ends.tolist():
        cv2.line(paper, (x1, y1), (x2, y2), (0, 0, 0), thickness, cv2.LINE_AA if smooth else cv2.LINE_8)
    return paper, ends + 0.5


def random_drawing(seed):
    """Up to two rectangles and five strokes."""
    rng, lines = np.random.default_rng(seed), []
    width, height, thickness = (
        rng.choice([400, 512, 640, 900]),
        rng.choice([400, 512, 640]),
        rng.choice([1, 2, 2, 3, 4]),
    )
    for _ in range(rng.integers(3)):
        (x1, x2), (y1, y2) = (np.sort(rng.uniform(0.05, 0.95, 2)) * side for side in (width, height))
        if min(x2 - x1, y2 - y1) > 30:
            lines += [[x1, y1, x2, y1], [x2, y1, x2, y2], [x1, y2, x2, y2], [x1, y1, x1, y2]]
    lines += [rng.uniform(0.05, 0.95, 4) * [width, height, width, height] for _ in range(rng.integers(1, 6))]
    return on_paper(lines, width, height, int(thickness), smooth=seed % 2)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_prebuilt_graphs_are_current(precision):
    """If not, run scripts/prebuild.py."""
    assert prebuilt_file(sha256(BUNDLED), precision).exists()
    exact, prebuilt = lineae.load(device="cpu", fuse=False), lineae.load(device="cpu", precision=precision)
    share = agreement(exact.detect(sample_images()), prebuilt.detect(sample_images()), exact.input_size, precision)
    assert share > {"fp32": 0.99, "bf16": 0.9}[precision]


def test_the_first_prediction_needs_no_torch(tmp_path):
    program = (
        "import sys, lineae; assert lineae.load(device='cpu').predict(lineae.SAMPLE); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], env=os.environ | {"LINEAE_CACHE": str(tmp_path)}, check=True)


def test_it_is_small(detector):
    assert BUNDLED.stat().st_size <= 8e6 and sum(p.numel() for p in detector.network.parameters()) <= 4e6


@pytest.mark.parametrize("side", [384, 512, pytest.param(640, marks=pytest.mark.slow), 768])
def test_scores_at_each_size(side, shared):
    detector = lineae.load(input_size=side, device="cpu")
    scores = [lineae.evaluate(detector, shared / f"data/{name}_dev")["sap10"] for name in ("wireframe", "york")]
    assert scores == pytest.approx(SCORES[side], abs=0.2)


def test_scores_on_turned_photographs(detector, shared):
    split = evaluation_split(shared / "data/wireframe_dev")
    scores = [
        sap10(detector, (turned(*split.sample(n), angles[n % len(angles)]) for n in range(len(split))))
        for angles in ([0], [30, 45, 60, -30, -45, -60])
    ]
    assert scores == pytest.approx([62.0, 57.0], abs=0.5)


def test_score_on_plain_drawings(detector):
    assert sap10(detector, map(random_drawing, range(100, 200))) == pytest.approx(98.2, abs=0.7)


def test_a_stroke_is_found_at_every_angle(detector):
    for angle in np.radians(range(0, 180, 5)):
        reach = 130 * np.array([np.cos(angle), np.sin(angle)])
        paper, truth = on_paper([[*(256 - reach), *(256 + reach)]], 512, 512)
        found = detector.predict(paper)
        assert len(found) and nearest(found.xyxy[:1] / 4, truth / 4)[1][0] < 10, np.degrees(angle)


def test_lines_are_placed_to_hundredths_of_a_pixel(detector, shared):
    exact, york = (lineae.evaluate(detector, shared / "data" / name) for name in ("exact_edges", "york_dev"))
    assert exact["placement_px"] < 0.015 and york["direction_degrees"] < 0.31
    assert york["repeatability"] > 90 and york["repeat_px"] < 0.055 and york["refined_sap10"] > york["sap10"] - 0.2


@pytest.mark.parametrize("family", ["grid", "table", "tall", "plan", "strokes", "staves"])
def test_line_art_is_found_once(family, detector, shared):
    records = [record for record in evaluation_split(shared / "data/line_art") if record.path.stem.startswith(family)]
    pairs = [(record.labels.lines, detector.predict(record.path).xyxy) for record in records]
    found, drawn = (sum(length_near(*pair[::way]) for pair in pairs) for way in (1, -1))
    true, predicted = (sum(lengths(pair[side]).sum() for pair in pairs) for side in (0, 1))
    assert found > 0.95 * true and drawn > 0.97 * predicted and drawn < 1.05 * found


def test_every_rule_of_graph_paper_is_found(detector):
    rules = [[x, 0, x, 479] for x in range(12, 640, 24)] + [[0, y, 639, y] for y in range(12, 480, 24)]
    paper, truth = on_paper(rules, 640, 480, thickness=1)
    found = detector.predict(paper)
    assert len(found) == len(truth) and length_near(truth, found.xyxy) > 0.98 * lengths(truth).sum()


def test_a_long_line_keeps_its_ends_in_tiles(detector):
    paper, truth = on_paper([[300, 400, 4700, 2200]], 5000, 2600, thickness=5)
    found = detector.predict(paper, tile=1024)
    assert len(found) == 1 and nearest(truth, found.xyxy)[1][0] < 10**2


def test_a_chessboard_has_each_edge_once(detector):
    board = np.pad(np.kron(np.indices((5, 5)).sum(0) % 2, np.ones((90, 90))) * 190 + 30, 40, constant_values=140)
    view = np.array([[1, 0.08, -10], [-0.05, 1, 20], [1e-4, 0, 1]])
    graph = detector.predict(cv2.warpPerspective(board.astype(np.uint8), view, board.shape, borderValue=140)).graph(
        split=True
    )
    corners = project(graph.junctions - 0.5, np.linalg.inv(view)) + 0.5 - 40
    assert (len(corners), len(graph.edges)) == (36, 60) and np.abs(corners - 90 * (corners / 90).round()).max() < 0.3


def test_vanishing_points_on_york(detector, shared):
    known, errors = json.loads((shared / "data/york_dev/vanishing_points.json").read_text()), []
    camera = np.array(known["K"])
    for path in map(Path, evaluation_split(shared / "data/york_dev").paths[::3]):
        found = detector.predict(path).vanishing_points(camera[0, 0], camera[:2, 2])
        true = np.array(known["directions"][path.stem]) * [1, -1, 1]  # its y points up
        errors += list(np.abs(true @ found.directions.T).max(1) / np.linalg.norm(true, axis=1))
    assert np.median(errors) > np.cos(np.radians(1))


def test_the_command_straightens_and_writes_vectors(command, tmp_path):
    cv2.imwrite(str(tmp_path / "blank.png"), np.zeros((50, 50), np.uint8))
    done = command(
        "predict", lineae.SAMPLE, "blank.png", "--straighten", "--format", "svg", "csv", "--json", "a.jsonl", code=1
    )
    written = {"sample_straight.jpg"} | {
        f"{name}_lines.{kind}" for name in ("sample", "blank") for kind in ("svg", "csv")
    }
    assert {
        path.name for path in (tmp_path / "output").iterdir()
    } == written and "blank.png: the image has too few" in done.stderr
    photo, blank = lineae.Lines.read(tmp_path / "a.jsonl")
    assert len(photo) == len((tmp_path / "output/sample_lines.csv").read_text().splitlines()) - 1 > len(blank) == 0


def test_the_recipe_runs_in_parts(command, tmp_path):
    words = ["train", "--config", RECIPE, "--data", "synth:scenes:2:128", "synth:figures:2:128", "--output", "run"]
    words += ["--device", "cpu", "--part-minutes", 1e-9, "--options", "steps=2", "batch_size=2"]
    for finished in (False, True):
        command(*words, "multi_scale_sides=[96,128]")
        assert (tmp_path / "run/run_complete.json").exists() == finished
        kernels = [tensor for tensor in load_file(tmp_path / "run/last.safetensors").values() if tensor.ndim > 1]
        assert {tensor.dtype.name for tensor in kernels} == {"float16"}
        detector = lineae.load(tmp_path / "run/last.safetensors", backend="torch")
        assert len(detector.predict(lineae.SAMPLE)) > 30 and detector.config.inference.refine
