"""Against the outputs and scores of the reference code."""

import json

import numpy as np
import pytest
from safetensors.torch import load_file

import lineae
from lineae.core.variants import PUBLISHED, VARIANTS
from lineae.models.network import assemble, fuse
from lineae.training.recipes import resolve
from lineae.weights.published import convert_tensors

HUGE = ("2xl", "3xl")


def parity(formula, network, images, name):
    output = network(images)
    return formula.agreement(output.lines[0].numpy(), output.logits[0, :, 0].numpy(), formula.expected(name))


@pytest.mark.parametrize("variant", [pytest.param(v, marks=[pytest.mark.slow] * (v in HUGE)) for v in PUBLISHED])
def test_network_matches_the_reference(variant, formula, tmp_path):
    formula.write_checkpoint(variant, path := tmp_path / "model.pth")
    detector = lineae.load(path, backend="torch", device="cpu", fuse=False)
    path.unlink()
    assert detector.config == VARIANTS[variant]
    images = formula.image(detector.config.inference.input_size[0])
    scores = [parity(formula, prepare(detector.network), images, variant) for prepare in (lambda n: n, fuse)]
    print(variant, "unfused and fused:", scores)
    assert min(scores) >= 0.99


@pytest.mark.parametrize("fused", [False, True])
def test_non_square_input(fused, formula, tmp_path):
    formula.write_checkpoint("a", tmp_path / "a.pth")
    network = lineae.load(tmp_path / "a.pth", backend="torch", device="cpu", fuse=fused).network
    assert parity(formula, network, formula.image(640)[..., :384, :], "a_384x640") >= 0.99


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_trained_checkpoint_keeps_its_scores(backend, shared):
    detector = lineae.load(shared / "weights/a_published_layout.pth", backend=backend, device="cpu")
    report = lineae.evaluate(detector, {name: shared / f"data/{name}_dev" for name in ("wireframe", "york")})
    scores = [report[f"{name}_{metric}"] for name in ("wireframe", "york") for metric in ("sap5", "sap10", "sap15")]
    assert scores == pytest.approx([46.05, 52.60, 55.07, 18.72, 22.45, 24.12], abs=0.2)
    assert [report["deploy_sap10"], report["york_deploy_sap10"]] == pytest.approx([51.82, 21.43], abs=0.2)


def test_the_starter_keeps_its_scores(shared):
    options = {"content_queries": True, "length_scaled_refinement": True, "num_queries": 900}
    config = VARIANTS["n"].updated(input_size=512, **options)
    network = assemble(config, convert_tensors(load_file(shared / "weights/n_starter.safetensors"), config))
    assert dev_scores(lineae.load(network), shared) == pytest.approx([58.1, 62.6, 65.1, 26.4, 28.8, 30.3], abs=0.2)


def dev_scores(detector, shared):
    reports = (lineae.evaluate(detector, shared / f"data/{name}_dev") for name in ("wireframe", "york"))
    return [report[metric] for report in reports for metric in ("sap5", "sap10", "sap15")]


@pytest.mark.parametrize("variant", PUBLISHED)
def test_published_recipe_has_the_published_settings(variant, shared):
    published = json.loads((shared / "parity/configs.json").read_text())[variant]
    ours = resolve({"recipe": "published"}, VARIANTS[variant], "backbone").flat()
    unused = {"initial_freeze_epochs", "unfreeze_interval"} if not ours["progressive_unfreeze"] else set()
    for name in (ours.keys() & published.keys()) - unused - {"variant", "freeze_norm"}:
        assert published[name] is None or np.allclose(ours[name], published[name], atol=0), name
    assert ours["class_loss_weight"] == published["weight_dict"]["loss_logits"]
