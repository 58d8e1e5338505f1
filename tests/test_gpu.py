"""What only a real GPU can show: recorded and compiled work gives what the CPU, or a direct step, gives."""

import gc

import pytest
import torch
from test_cuda_graphs import NEW, RUNS

import lineae
from lineae.runtime.agreement import agreement, sample_images
from lineae.training.distributed import Ranks
from lineae.training.options import sort_options
from lineae.training.setup import new_setup
from lineae.training.state import TrainState

pytestmark = pytest.mark.gpu
DEVICE = "cuda:0"


@pytest.mark.parametrize(
    "backend, precision, side",
    [("torch", "fp16", side) for side in (384, 512, 768)]
    + [("torch", "fp32", 512), ("torch-eager", "bf16", 512), ("torch-compile", "fp16", 640)],
)
def test_the_bundled_model_finds_the_lines_that_it_does_on_the_cpu(backend, precision, side):
    """Its duplicates are pooled, and away from 512 pixels its proposals are scaled."""
    exact = lineae.load(device="cpu", fuse=False, input_size=side)
    tested = lineae.load(device=DEVICE, backend=backend, precision=precision, input_size=side)
    share = agreement(exact.detect(sample_images()), tested.detect(sample_images()), tested.input_size, precision)
    assert share > 0.95


def losses(options, graphed):
    options = {"data": "synth:objects:16:128", "input_size": 128, "batch_size": 2, "num_queries": 300} | options
    options |= {"amp": False, "num_workers": 0, "cuda_graphs": graphed, "dropout": 0, "lr": 1e-4}
    ranks = Ranks(torch.device(DEVICE))
    state = TrainState(new_setup(*sort_options(options), ranks), ranks)
    with state.running(6) as batches:
        return [state.read(state.take_step(batches))["total"] for _ in range(6)]


STEPS = {name: RUNS[name] for name in ("fast", "published", "distilled")}
STEPS |= {"frozen norms": {"freeze_norm": True, "freeze_neck_norm": True}, "lite": NEW | {"variant": "lite"}}


@pytest.mark.parametrize("name", STEPS)
def test_recorded_steps_follow_direct_ones(name):
    assert losses(STEPS[name], graphed=True) == pytest.approx(losses(STEPS[name], graphed=False), rel=0.05)


def test_whole_runs_give_their_memory_back(tmp_path):
    """Without the garbage collector, which could otherwise free a graph in the middle of the next run's capture."""
    held, options = [], {"input_size": 128, "steps": 30, "eval_interval": 5, "num_workers": 2, "device": DEVICE}
    gc.disable()
    try:
        for name in "abc":
            run = lineae.train("synth:objects:32:128", output_dir=tmp_path / name, **options)
            held.append(torch.cuda.memory_allocated())
    finally:
        gc.enable()
    assert run.completion_file.exists() and len(lineae.load(run.best).config.inference.thresholds) == 1
    assert held[2] - held[0] < 2**20, held
