"""Exports, other projects' ONNX files, and the logic around TensorRT."""

import json
import sys
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import lineae
from lineae.core.variants import VARIANTS
from lineae.deployment import exporting
from lineae.evaluation.scoring import agreement, sample_images
from lineae.models.network import Network
from lineae.runtime import loading
from lineae.runtime.backends import tensorrt_backend
from lineae.weights.store import read_network, save_weights

SIZE = (256, 320)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    lineae.export(None, path := tmp_path_factory.mktemp("export") / "model.onnx", input_size=SIZE, batch_size=None)
    return path


def agrees_with_torch(detector):
    expected = lineae.load(backend="torch", device="cpu", input_size=SIZE).detect(sample_images())
    return agreement(expected, detector.detect(sample_images())) > 0.97


@pytest.mark.parametrize("backend", ["auto", "onnxruntime"])
def test_an_export_loads_under_any_name(backend, exported, tmp_path):
    (path := tmp_path / "lineae_s_1x3x256x320_900.onnx").write_bytes(exported.read_bytes())
    assert agrees_with_torch(lineae.load(path, backend=backend, batch_size=2))


def test_a_file_like_lineaes_needs_its_variant(exported, tmp_path):
    model = onnx.load(exported)
    del model.metadata_props[:]
    onnx.save(model, path := tmp_path / "model.onnx", save_as_external_data=True, location="model.onnx.data")
    with pytest.raises(lineae.LineaeError, match="name its variant"):
        lineae.load(path)
    assert agrees_with_torch(lineae.load(path, variant="n"))
    (tmp_path / "model.onnx.data").unlink()
    with pytest.raises(lineae.LineaeError, match="must lie beside it"):
        lineae.load(path, variant="n")


def test_a_file_like_lineas(tmp_path):
    text = """<ir_version: 8, opset_import: ["": 16]>
    g (float[N, 3, 64, 96] images, int64[N, 2] orig_target_sizes) => (float[N, 2, 4] lines, float[N, 2] scores)
    <float[1, 2, 4] fractions = {0, 0, 1, 1, 0.25, 0.5, 0.75, 0.5}, float[1, 2] given = {0.4, 0.9}> {
        sizes = Cast<to = 1>(orig_target_sizes)  both = Concat<axis = 1>(sizes, sizes)
        lines = Mul(fractions, both)  scores = Identity(given)
    }"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "linea.onnx")
    lines = lineae.load(tmp_path / "linea.onnx", backend="onnxruntime").predict(np.zeros((100, 400, 3), np.uint8))
    assert lines.xyxy.tolist() == [[100, 50, 300, 50], [0, 0, 400, 100]]


def test_a_failed_check_leaves_the_folder_as_it_was(exported, monkeypatch, tmp_path):
    monkeypatch.setattr(exporting, "write_onnx", lambda _, path, batch: path.write_bytes(exported.read_bytes()))
    (path := tmp_path / "model.onnx").write_text("an earlier export")
    with pytest.raises(lineae.LineaeError, match="finds only"):
        lineae.export(untrained("a", tmp_path), path)
    assert path.read_text() == "an earlier export" and not list(tmp_path.glob(".draft*"))


def untrained(variant, folder):
    torch.manual_seed(0)
    save_weights(Network(VARIANTS[variant]), path := folder / f"{variant}.safetensors")
    return path


def test_weights_with_nan_are_an_error(tmp_path):
    network = read_network(lineae.load(backend="torch", device="cpu").path)
    network.backbone.core.stem.stem1.conv.weight.data[0] = torch.nan
    save_weights(network, tmp_path / "nan.safetensors")
    with pytest.raises(lineae.LineaeError, match="NaN"):
        lineae.load(tmp_path / "nan.safetensors").predict(lineae.SAMPLE)


@pytest.mark.parametrize("precision", ["fp16", pytest.param("bf16", marks=pytest.mark.slow), "int8"])
def test_lower_precisions_keep_the_score(precision, command, shared, tmp_path):
    model, data = shared / "weights/a_published_layout.pth", shared / "data/wireframe_dev"
    options = ["--precision", precision, "--data", data]
    command("export", "--model", model, "--output", "a.onnx", "--report", "r.json", "--topk", 300, *options)
    assert json.loads((tmp_path / "r.json").read_text())["torch_sap10"] == pytest.approx(51.82, abs=0.05)
    assert lineae.load(tmp_path / "a.onnx").precision == precision


@pytest.mark.slow
def test_an_official_dinov3_takes_bf16_unless_shown_safe(tmp_path):
    report = lineae.export(untrained("l", tmp_path), tmp_path / "l.onnx", precision="fp16", input_size=64)
    assert report["precision"] == "fp16+bf16"


@pytest.mark.slow
def test_a_model_above_two_gib(formula, tmp_path):
    formula.write_checkpoint("3xl", tmp_path / "3xl.pth")
    lineae.export(tmp_path / "3xl.pth", tmp_path / "out/3xl.onnx")
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["3xl.onnx", "3xl.onnx.data"]


class StandInEngine:
    """An engine, and its context, whose plan is an ONNX file that ONNX Runtime runs on host memory."""

    name = "lineae"

    def __init__(self, plan, shapes):
        self.session, self.addresses = onnxruntime.InferenceSession(plan), {}
        results = self.session.run(None, {"images": np.zeros(shapes["images"], np.float32)})
        self.shapes = shapes | {out.name: result.shape for out, result in zip(self.session.get_outputs(), results)}
        self.num_io_tensors, self.get_tensor_name = 3, list(self.shapes).__getitem__
        self.get_tensor_shape, self.set_tensor_address = self.shapes.get, self.addresses.__setitem__

    def create_execution_context(self):
        return self

    def get_tensor_mode(self, name):
        return "input" if name == "images" else "output"

    def get_tensor_dtype(self, name):
        return np.float32

    def execute_async_v3(self, stream):
        binding = self.session.io_binding()
        for name, address in self.addresses.items():
            bind = binding.bind_input if name == "images" else binding.bind_output
            bind(name, "cpu", 0, np.float32, self.shapes[name], address)
        self.session.run_with_iobinding(binding)
        return True


@pytest.fixture
def tensorrt(monkeypatch):
    trt, shapes = MagicMock(__version__="11.4.0", TensorIOMode=SimpleNamespace(OUTPUT="output"), nptype=np.dtype), {}
    trt.Builder().create_optimization_profile().set_shape = lambda name, least, usual, most: shapes.update(
        {name: usual}
    )
    parsed = trt.OnnxParser().parse_from_file
    trt.Builder().build_serialized_network.side_effect = lambda *_: Path(parsed.call_args[0][0]).read_bytes()
    trt.Runtime().deserialize_cuda_engine = lambda plan: StandInEngine(plan, shapes)
    monkeypatch.setitem(sys.modules, "tensorrt", trt)
    cuda = MagicMock(device=nullcontext, stream=nullcontext)
    monkeypatch.setattr(tensorrt_backend, "torch", SimpleNamespace(cuda=cuda, from_numpy=torch.from_numpy))
    monkeypatch.setattr(loading, "_choose", lambda backend, *_: (backend, "cpu"))
    return trt


def test_an_engine_is_built_once_and_checked(tensorrt, exported):
    for _ in range(2):
        assert agrees_with_torch(lineae.load(exported, backend="tensorrt", batch_size=2))
    assert tensorrt.Builder().build_serialized_network.call_count == 1
    tensorrt.Builder().create_builder_config().clear_flag.assert_called_with(tensorrt.BuilderFlag.TF32)


def test_a_wrong_engine_is_not_kept(tensorrt, exported, monkeypatch):
    monkeypatch.setattr(StandInEngine, "execute_async_v3", lambda *_: True)
    for _ in range(2):
        with pytest.raises(lineae.LineaeError, match="engine finds only"):
            lineae.load(exported, backend="tensorrt", batch_size=3)


def test_an_engine_needs_its_own_metadata(tensorrt, exported, tmp_path):
    loading.write_engine(loading.read_graph(exported), path := tmp_path / "m.engine", "cpu", batch=1)
    assert agrees_with_torch(lineae.load(path, backend="tensorrt"))
    (tmp_path / "m.engine.json").unlink()
    with pytest.raises(lineae.LineaeError, match=r"needs the m\.engine\.json"):
        lineae.load(path, backend="tensorrt")
