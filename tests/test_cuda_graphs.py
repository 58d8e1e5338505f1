"""The logic of replayed training steps, on a stand-in for CUDA graphs that runs on the CPU.

Like a real graph, the stand-in remembers operations and the tensors that they touched, and nothing of Python. So a step
that kept a stale input, or froze a number that should change, gives other weights than a direct step does.
"""

import gc
import weakref
from contextlib import nullcontext
from unittest.mock import MagicMock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import lineae
from lineae.training.distributed import Ranks
from lineae.training.options import sort_options
from lineae.training.setup import new_setup
from lineae.training.state import TrainState

# A real capture fails on these: they read a value back, have a shape that depends on values, or upload from the host.
FORBIDDEN = {"_local_scalar_dense", "nonzero", "masked_select", "lift_fresh"}


class StandInGraph(TorchDispatchMode):
    replays = 0

    def __init__(self):
        super().__init__()
        self.operations, self.has_run = [], True  # unlike a real capture, this one also does the work

    def __torch_dispatch__(self, operation, types, inputs=(), options=None):
        assert operation.overloadpacket.__name__ not in FORBIDDEN, operation
        outputs = operation(*inputs, **options or {})
        if operation.namespace == "aten" and not operation.is_view:
            self.operations.append((operation, inputs, options or {}, outputs))
        return outputs

    @torch.no_grad()
    def replay(self):
        if self.has_run:
            self.has_run = False
            return
        StandInGraph.replays += 1
        for operation, inputs, options, outputs in self.operations:
            for recorded, new in zip(tree_leaves(outputs), tree_leaves(operation(*inputs, **options))):
                if isinstance(new, torch.Tensor) and new.data_ptr() != recorded.data_ptr():
                    recorded.copy_(new)


@pytest.fixture(autouse=True)
def cuda(monkeypatch):
    for name in ("Stream", "current_stream", "synchronize", "graph_pool_handle"):
        monkeypatch.setattr(torch.cuda, name, MagicMock())
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", StandInGraph)
    monkeypatch.setattr(torch.cuda, "graph", lambda graph, *_: graph)
    monkeypatch.setattr(StandInGraph, "replays", 0)


def trained(options, graphed, steps=4):
    options = {"data": "synth:objects:16:64", "input_size": 64, "batch_size": 1, "num_queries": 300} | options
    ranks = Ranks(torch.device("cpu"))
    state = TrainState(new_setup(*sort_options(options | {"amp": False, "num_workers": 0}), ranks), ranks)
    state.graphed, state.batches.padded = graphed, True
    with state.running(steps) as batches:
        logged = [state.take_step(batches) for _ in range(steps)]
    return state, torch.stack([values[0] for _, values in logged])


NEW = {"variant": "a", "pretrained": False}
PUBLISHED = NEW | {"recipe": "published", "multi_scale": False}
TAUGHT = {"distill_teacher_checkpoint": "default", "distill_allow_unqualified_teacher": True}
TAUGHT |= {"distill_confidence_threshold": 0.05, "distill_feature_weight": 1, "distill_warmup_steps": 10}
RUNS = {
    "fast": NEW | {"gradient_accumulation_steps": 2, "freeze_norm": True, "dropout": 0.1},
    "published": PUBLISHED,
    "distilled": PUBLISHED | TAUGHT,
    "distilled independently": PUBLISHED | TAUGHT | {"distill_matching_mode": "independent"},
    "flow": PUBLISHED | {"head": "flow", "dec_layers": 2},
    "quality": {"stage": "quality"},
}


@pytest.mark.parametrize("name", RUNS)
def test_replayed_steps_equal_direct_ones(name):
    (direct, direct_losses), (replayed, losses) = (trained(RUNS[name], graphed) for graphed in (False, True))
    assert StandInGraph.replays >= 4 and torch.equal(losses, direct_losses)
    assert all(map(torch.equal, direct.objective.state_dict().values(), replayed.objective.state_dict().values()))


def test_graphs_go_with_their_run():
    """Without waiting for the garbage collector, since a graph that is freed during a later capture would abort it."""
    gc.disable()
    try:
        state, _ = trained(PUBLISHED, graphed=True, steps=2)
        graph = weakref.ref(next(iter(state.backward.recordings.values()))[1].graph)
        del state
        assert graph() is None
    finally:
        gc.enable()


def test_a_whole_run_leaves_no_graph(monkeypatch, tmp_path):
    graphs, start = weakref.WeakSet(), TrainState.__init__

    def graphed(state, *arguments):
        start(state, *arguments)
        state.graphed = state.batches.padded = True

    monkeypatch.setattr(TrainState, "__init__", graphed)
    monkeypatch.setattr(torch.cuda, "graph", lambda graph, *_: graphs.add(graph) or graph)
    gc.disable()
    try:
        options = {"input_size": 64, "batch_size": 1, "steps": 3, "amp": False, "device": "cpu"} | NEW | TAUGHT
        lineae.train("synth:objects:3:64", output_dir=tmp_path, num_queries=300, **options)
        assert StandInGraph.replays and not graphs
    finally:
        gc.enable()
