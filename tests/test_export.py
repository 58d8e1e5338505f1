"""Exports, other projects' ONNX files, and the logic around TensorRT."""

import hashlib
import json
import pickle
import shutil
import sys
from contextlib import nullcontext
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import TensorProto

import lineae
from lineae.core import sha256
from lineae.core.variants import VARIANTS
from lineae.data.synthetic import synthesise
from lineae.deployment import exporting
from lineae.geometry.segments import nearest
from lineae.io.images import cv2
from lineae.models.network import Network
from lineae.runtime import loading, runners
from lineae.runtime.agreement import agreement, sample_images
from lineae.runtime.backends import tensorrt_backend
from lineae.runtime.interface import inspect_onnx
from lineae.runtime.prebuilt import prebuilt_file
from lineae.weights.downloads import BUNDLED
from lineae.weights.store import read_network, save_weights

SIZE = (256, 320)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """The export of a detector whose file has since been replaced by another model's."""
    folder = tmp_path_factory.mktemp("export")
    detector = lineae.load(shutil.copy(BUNDLED, folder), backend="torch", device="cpu")
    untrained("a", folder).replace(detector.path)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(folder))
        assert lineae.export(detector, "~/model.onnx", input_size="256x320", batch_size=None)["agreement"] > 0.99
    return folder / "model.onnx"


@cache
def torch_detections():
    return list(lineae.load(backend="torch", device="cpu", input_size=SIZE).detect(sample_images()))


def agrees_with_torch(detector):
    return agreement(torch_detections(), detector.detect(sample_images()), SIZE) > 0.99


def worst_corner(detector):
    """How far, in pixels, the best lines are from the sides of a drawn quadrilateral."""
    image, corners = np.full((300, 400, 3), 210, np.uint8), np.array([[60, 50], [330, 70], [350, 240], [40, 260]])
    cv2.fillPoly(image, [corners], (60, 50, 40), cv2.LINE_AA)
    sides = np.hstack([corners, np.roll(corners, 1, 0)]) + 0.5
    return nearest(sides, detector.predict(image, max_lines=6).xyxy)[1].max() ** 0.5


@pytest.mark.parametrize("backend", ["auto", "onnxruntime"])
def test_an_export_finds_drawn_lines(backend, exported):
    assert worst_corner(lineae.load(exported, backend=backend)) < 4


@pytest.mark.parametrize("precision", ["fp16", pytest.param("bf16", marks=pytest.mark.slow), "int8"])
def test_lower_precisions_find_drawn_lines(precision, exported, monkeypatch, tmp_path):
    if precision == "int8":  # it starts from the FP32 graph, which need not be written again
        monkeypatch.setattr(exporting, "write_onnx", lambda _, path, batch: shutil.copy(exported, path))
    data = synthesise("drawings", tmp_path / "data", count=4, val_count=4, size=256)
    options = {"precision": precision, "input_size": SIZE, "data": data, "max_sap_drop": 5}
    report = lineae.export(None, tmp_path / "m.onnx", **options)
    assert report["sap10"] > 30 and report["agreement"] > 0.6
    detector = lineae.load(tmp_path / "m.onnx")
    assert detector.precision == precision and worst_corner(detector) < 4
    if precision == "fp16":
        with pytest.raises(lineae.LineaeError, match="takes batches of 1, not 4"):
            lineae.load(tmp_path / "m.onnx", batch_size=4)


def shifted(path, output, amount):
    """The graph with an amount added to one of its outputs."""
    model = onnx.load(path)
    for node in model.graph.node:
        node.output[:] = ["unshifted" if name == output else name for name in node.output]
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(amount), "shift"))
    model.graph.node.append(onnx.helper.make_node("Add", ["unshifted", "shift"], [output]))
    return model


@pytest.mark.parametrize(
    ("precision", "output", "amount"),
    [
        ("fp32", "pred_lines", 0.1 / SIZE[0]),
        ("fp32", "pred_logits", -0.05),
        ("fp16", "pred_logits", -0.3),
        ("bf16", "pred_lines", [0, 1 / SIZE[0]] * 2),
        ("int8", "pred_lines", [1 / SIZE[1], 0] * 2),
        ("int8", "pred_logits", -0.6),
    ],
)
def test_a_shifted_export_is_refused(precision, output, amount, exported, monkeypatch, tmp_path):
    wrong = shifted(exported, output, amount)
    monkeypatch.setattr(exporting, "write_onnx", lambda _, path, batch: onnx.save(wrong, path))
    monkeypatch.setattr(exporting, "quantise", lambda *_, signed: None)
    data = synthesise("scenes", tmp_path / "data", count=1, val_count=1, size=256) if precision == "int8" else None
    (path := tmp_path / "model.onnx").write_text("an earlier export")
    with pytest.raises(lineae.LineaeError, match="finds only"):
        lineae.export(None, path, precision=precision, input_size=SIZE, data=data)
    assert path.read_text() == "an earlier export" and not list(tmp_path.glob(".draft*"))


def test_an_export_cannot_be_changed(exported):
    for options, message in [
        ({"flow_steps": 2}, "flow_steps cannot be changed"),
        ({"fuse": False}, "fuse cannot be changed"),
        ({"precision": "fp16"}, "precision is fixed"),
        ({"variant": "xl"}, r"model\.onnx: .* not xl"),
        ({"sise": 64}, "unknown option"),
    ]:
        with pytest.raises(lineae.LineaeError, match=message):
            lineae.load(exported, **options)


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
    detector, digest = lineae.load(path, backend="onnxruntime", variant="n"), hashlib.sha256(path.read_bytes())
    (tmp_path / "model.onnx.data").write_bytes(b"")
    (tmp_path / "model.onnx.data").unlink()
    with pytest.raises(lineae.LineaeError, match="must lie beside it"):
        lineae.load(path, variant="n")
    path.unlink()
    assert agrees_with_torch(detector) and agrees_with_torch(pickle.loads(pickle.dumps(detector)))
    (row,) = lineae.benchmark(detector, warmup=0, iterations=1, repeats=1, batch_sizes=[], memory=False)["models"]
    assert row["sha256"] == digest.hexdigest()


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


def untrained(variant, folder):
    torch.manual_seed(0)
    save_weights(Network(VARIANTS[variant]), path := folder / f"{variant}.safetensors")
    return path


def test_weights_with_nan_are_an_error(tmp_path):
    network = read_network(BUNDLED)
    network.backbone.core.stem.stem1.conv.weight.data[0] = torch.nan
    save_weights(network, tmp_path / "nan.safetensors")
    with pytest.raises(lineae.LineaeError, match="NaN"):
        lineae.load(tmp_path / "nan.safetensors").predict(lineae.SAMPLE)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp16", "bf16", "int8"])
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
    assert_tensorrt_takes(tmp_path / "l.onnx")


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
    graph = runners.Graph(lambda: nullcontext(exported), *inspect_onnx(exported)[:2])
    runners.write_engine(graph, path := tmp_path / "m.engine", "cpu", batch=1)
    detector = lineae.load(path, backend="tensorrt")
    (tmp_path / "m.engine.json").unlink()
    assert agrees_with_torch(detector) and agrees_with_torch(pickle.loads(pickle.dumps(detector)))
    with pytest.raises(lineae.LineaeError, match=r"needs the m\.engine\.json"):
        lineae.load(path, backend="tensorrt")


def test_a_published_file_takes_half_precision_on_tensorrt(tensorrt, exported, tmp_path):
    model = onnx.load(exported)
    del model.metadata_props[:]
    onnx.save(model, path := tmp_path / "lineae_n_1x3x256x320_1200.onnx")
    for precision, wanted in (("auto", "fp16"), ("fp32", "fp32")):
        detector = lineae.load(path, backend="tensorrt", precision=precision)
        assert detector.precision == wanted
        assert agreement(torch_detections(), detector.detect(sample_images()), SIZE, wanted) > 0.9
        if wanted == "fp16":
            parsed = onnx.load(tensorrt.OnnxParser().parse_from_file.call_args[0][0]).graph
            halved = sum(
                len(tensor.raw_data) for tensor in parsed.initializer if tensor.data_type == TensorProto.FLOAT16
            )
            assert halved > 0.8 * sum(len(tensor.raw_data) for tensor in parsed.initializer)


def test_a_backbone_gets_bf16_only_where_the_runtime_has_it(monkeypatch):
    for ampere, backend, wanted in [(True, "tensorrt", True), (False, "tensorrt", False), (True, "onnxruntime", False)]:
        monkeypatch.setattr(runners, "gpu_has_bf16", lambda _, ampere=ampere: ampere)
        assert runners._has_bf16(runners.LoadOptions(backend, "cuda:0")) == wanted


# What TensorRT 10.1's ONNX parser takes in FP32, FP16 and BF16 alike, by its table of operators.
TENSORRT = """Abs Add ArgMax AveragePool Cast Clip Concat Conv ConvTranspose Div Erf Exp Expand Gather GatherElements
    GatherND Gelu Gemm Greater InstanceNormalization LayerNormalization Log MatMul Max MaxPool Min Mul Neg Pad Pow
    Reciprocal ReduceMax ReduceMean ReduceSum Relu Reshape Resize ScatterElements Shape Sigmoid Sin Slice Softmax Split
    Sqrt Squeeze Sub TopK Transpose Unsqueeze Where"""


def assert_tensorrt_takes(path):
    graph = onnx.shape_inference.infer_shapes(onnx.load(path)).graph
    types = {value.name: value.type.tensor_type.elem_type for value in graph.value_info}
    assert {node.op_type for node in graph.node} - set(TENSORRT.split()) == {"GridSample"}
    assert {types[node.input[0]] for node in graph.node if node.op_type == "GridSample"} == {TensorProto.FLOAT}


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_tensorrt_has_our_operators(precision):
    assert_tensorrt_takes(prebuilt_file(sha256(BUNDLED), precision))
