"""The bundled model does what its card says, and its recipe runs."""

from pathlib import Path

import cv2
import numpy as np
import pytest
from safetensors.numpy import load_file

import lineae
from lineae.data.augment import warp
from lineae.data.dataset import evaluation_split
from lineae.evaluation.metrics import SapEvaluator, match
from lineae.geometry.segments import nearest
from lineae.weights.downloads import BUNDLED

RECIPE = Path(__file__).parent.parent / "recipes/bundled.toml"
SCORES = {384: (60.0, 27.3), 512: (64.3, 29.8), 640: (66.2, 30.0), 768: (65.2, 29.4)}


@pytest.fixture(scope="module")
def detector():
    return lineae.load(device="cpu")


def sap10(detector, images):
    """Of pairs of an image and its true lines in pixels."""
    matches = []
    for rgb, truth in images:
        found, scale = detector.predict(rgb, threshold=0), np.array(rgb.shape[1::-1] * 2)
        matches.append(match(found.xyxy / scale, found.scores, truth / scale))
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
    assert scores == pytest.approx([61.5, 55.4], abs=0.5)


def test_score_on_plain_drawings(detector):
    assert sap10(detector, map(random_drawing, range(100, 200))) == pytest.approx(95.1, abs=0.7)


def test_a_stroke_is_found_at_every_angle(detector):
    for angle in np.radians(range(0, 180, 5)):
        reach = 130 * np.array([np.cos(angle), np.sin(angle)])
        paper, truth = on_paper([[*(256 - reach), *(256 + reach)]], 512, 512)
        found = detector.predict(paper)
        assert len(found) and nearest(found.xyxy[:1] / 4, truth / 4)[1][0] < 10, np.degrees(angle)


def test_the_recipe_runs_in_parts(command, tmp_path):
    words = ["train", "--config", RECIPE, "--data", "synth:scenes:2:128", "synth:drawings:2:128", "--output", "run"]
    words += ["--device", "cpu", "--part-minutes", 1e-9, "--options", "steps=2", "batch_size=2"]
    for finished in (False, True):
        command(*words, "multi_scale_sides=[96,128]")
        assert (tmp_path / "run/run_complete.json").exists() == finished
        kernels = [tensor for tensor in load_file(tmp_path / "run/last.safetensors").values() if tensor.ndim > 1]
        assert {tensor.dtype.name for tensor in kernels} == {"float16"}
        assert len(lineae.load(tmp_path / "run/last.safetensors", backend="torch").predict(lineae.SAMPLE)) > 30
