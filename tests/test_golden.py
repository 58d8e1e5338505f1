"""Small cases with stored answers, which guard the network, the losses and sAP in any checkout.

The answers in `golden/` were computed by a version of this package that agreed with the reference code on all sixteen
variants, and on its losses and sAP. They are not to be regenerated: a difference means that the published models have
changed their behaviour. Each `.npz` also lists the names and shapes of a published checkpoint's tensors. Its number of
queries is cut to 24, whose scores are too far apart for rounding to change their order.
"""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conftest import ROOT
from golden import inputs
from torch.nn.utils.rnn import pad_sequence

from lineae.evaluation.metrics import SapEvaluator, match
from lineae.models.decoder import Predictions, take
from lineae.models.network import align_channels, fuse
from lineae.training.batches import Batch, TeacherTargets
from lineae.training.distillation import anchor_costs, distill_schedule, pair_losses
from lineae.training.losses import Targets, matched_losses, published_costs
from lineae.training.matching import hungarian
from lineae.training.options import DistillOptions
from lineae.weights.store import read_network

GOLDEN = ROOT / "tests/golden"


def golden_network(variant, folder):
    layout = np.load(GOLDEN / f"{variant}.npz")["layout"].astype(str)
    torch.save(inputs.checkpoint(variant, layout), path := folder / "model.pth")
    network = read_network(path).requires_grad_(False)
    path.unlink()
    return network


def differences(network):
    """The outputs that differ from the stored ones by more than FP32 rounding does, and by how much."""
    output, stored = network(inputs.image(), trace=True), np.load(GOLDEN / f"{network.config.variant}.npz")
    ours = {f"p{level}": features[:, ::16, ::2, ::3] for level, features in enumerate(output.features, 3)}
    ours |= {"cell_lines": output.trace.cells.lines, "cell_logits": output.trace.cells.logits}
    ours |= {"lines": output.lines, "logits": output.logits}
    errors = {name: np.abs(values[0].numpy() - stored[name]).max() for name, values in ours.items()}
    return {name: error for name, error in errors.items() if not error < (1e-5 if "lines" in name else 1e-4)}


@pytest.mark.parametrize("variant", ["a", "x"])
def test_network_gives_the_stored_outputs(variant, tmp_path):
    network = golden_network(variant, tmp_path)
    assert differences(network) == {}
    assert differences(fuse(network)) == {}
    assert differences(align_channels(network)) == {}


@pytest.mark.parametrize(
    ("variant", "tensor"),
    [
        ("a", "backbone.core.stem.stem2a.conv.weight"),
        ("a", "encoder.fpn_blocks.1.cv3.bottlenecks.0.branches.2.conv.weight"),
        ("a", "decoder.layers.0.cross_attn.sampling_ratios.weight"),
        ("a", "decoder.layers.1.step_head.layers.2.weight"),
        ("x", "backbone.core.rope_embed.periods"),
    ],
)
def test_one_tensor_that_is_wrong_by_a_hundredth_is_noticed(variant, tensor, tmp_path):
    network = golden_network(variant, tmp_path)
    network.state_dict()[tensor].mul_(1.01)
    assert differences(network)


@pytest.mark.parametrize(
    ("function", "option"), [("grid_sample", {"align_corners": True}), ("gelu", {"approximate": "tanh"})]
)
def test_a_slightly_different_operation_is_noticed(function, option, tmp_path, monkeypatch):
    original = getattr(F, function)
    monkeypatch.setattr(F, function, lambda *args, **options: original(*args, **options | option))
    assert differences(golden_network("a", tmp_path))


@pytest.fixture(params=["golden", "reference"])
def case(request):
    """True lines, a student's and a teacher's predictions, and the losses and sAP that are expected of them."""
    if request.param == "reference":
        return json.loads((request.getfixturevalue("shared") / "parity/expected/losses.json").read_text())
    truth, student = inputs.scored_lines("student")
    expected = json.loads((GOLDEN / "losses.json").read_text())
    return {"truth": truth, "student": student, "teacher": inputs.scored_lines("teacher")[1], "expected": expected}


def test_sap(case):
    images = zip(np.array(case["student"]["lines"]), np.array(case["student"]["logits"]), case["truth"])
    board = SapEvaluator([match(lines, logits[:, 0], np.reshape(truth, (-1, 4))) for lines, logits, truth in images])
    expected = {name: value for name, value in case["expected"].items() if "sap" in name}
    assert {name: board.summary(20)[name] for name in expected} == pytest.approx(expected, abs=1e-3)


def test_losses(case):
    student, teacher = (
        Predictions(*(torch.tensor(case[who][name]) for name in Predictions._fields)) for who in ("student", "teacher")
    )
    lines = pad_sequence([torch.tensor(lines).reshape(-1, 4) for lines in case["truth"]], batch_first=True)
    counts = torch.tensor([len(lines) for lines in case["truth"]])
    truth = Targets(
        lines, torch.zeros(lines.shape[:2], dtype=int), (torch.arange(lines.shape[1]) < counts[:, None]).float()
    )
    matched = hungarian(published_costs(student, truth), counts)
    class_loss, line_loss = (loss.sum() / counts.sum() for loss in matched_losses(student, truth, matched))

    options, (logits, order) = DistillOptions(), teacher.logits[..., 0].sort(descending=True)
    schedule = torch.tensor([*distill_schedule(options, step=3125, total=45_000), 0])
    found = TeacherTargets(take(teacher.lines, order), logits, 0 * order, [], schedule=schedule)
    found = found._replace(anchors=hungarian(anchor_costs(found, truth, options), counts))
    taught = pair_losses(student, matched, Batch(None, truth, counts.sum(), teacher=found), options)

    ours = {name.replace("Distillation/", "kd_"): value for name, value in taught.items()}
    ours |= {"loss_logits": 2 * class_loss, "loss_line": 5 * line_loss}
    expected = {name: value for name, value in case["expected"].items() if "sap" not in name}
    assert {name: ours[name].item() for name in expected} == pytest.approx(expected, abs=2e-6)
