"""Against the outputs and scores of the reference code."""

import json

import numpy as np
import pytest

import lineae
from lineae.config import VARIANTS
from lineae.metrics import Scoreboard, match
from lineae.models.network import fuse

HUGE = ("2xl", "3xl")


def parity(formula, network, images, name):
    output = network(images)
    return formula.agreement(output.lines[0].numpy(), output.logits[0, :, 0].numpy(), formula.expected(name))


@pytest.mark.parametrize("variant", [pytest.param(v, marks=[pytest.mark.slow] * (v in HUGE)) for v in VARIANTS])
def test_network_matches_the_reference(variant, formula, tmp_path):
    formula.write_checkpoint(variant, path := tmp_path / "model.pth")
    detector = lineae.load(path, backend="torch", device="cpu", fuse=False)
    path.unlink()
    assert detector.config == VARIANTS[variant]
    images = formula.image(detector.config.eval_spatial_size[0])
    scores = [parity(formula, prepare(detector.network), images, variant) for prepare in (lambda n: n, fuse)]
    print(variant, "unfused and fused:", scores)
    assert min(scores) >= 0.99


@pytest.mark.parametrize("fused", [False, True])
def test_non_square_input(fused, formula, tmp_path):
    formula.write_checkpoint("a", tmp_path / "a.pth")
    network = lineae.load(tmp_path / "a.pth", backend="torch", device="cpu", fuse=fused).network
    assert parity(formula, network, formula.image(640)[..., :384, :], "a_384x640") >= 0.99


def test_sap_matches_the_reference(shared):
    case = json.loads((shared / "parity/expected/losses.json").read_text())
    pictures = zip(np.array(case["student"]["lines"]), np.array(case["student"]["logits"]), case["truth"])
    board = Scoreboard([match(lines, logits[:, 0], np.reshape(truth, (-1, 4))) for lines, logits, truth in pictures])
    expected = {name: value for name, value in case["expected"].items() if "sap" in name}
    assert {name: board.summary(20)[name] for name in expected} == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_trained_checkpoint_keeps_its_scores(backend, shared):
    detector = lineae.load(shared / "weights/a_published_layout.pth", backend=backend, device="cpu")
    report = lineae.evaluate(detector, {name: shared / f"data/{name}_dev" for name in ("wireframe", "york")})
    scores = [report[f"{name}_{metric}"] for name in ("wireframe", "york") for metric in ("sap5", "sap10", "sap15")]
    assert scores == pytest.approx([46.05, 52.60, 55.07, 18.72, 22.45, 24.12], abs=0.2)
    assert [report["deploy_sap10"], report["york_deploy_sap10"]] == pytest.approx([51.82, 21.43], abs=0.2)
