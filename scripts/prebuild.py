"""Write the bundled model's prebuilt graphs. Run it after changing that model, or the code of its network.

nbs/runtime/04_prebuilt.ipynb says what they are.
"""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from safetensors.numpy import load_file

from lineae.core import ASSETS, sha256
from lineae.runtime.onnx_graph import write_onnx
from lineae.runtime.pipelines import PixelPipeline, configured, for_inference
from lineae.runtime.prebuilt import prebuilt_file
from lineae.weights.downloads import BUNDLED

ROUNDING = {TensorProto.FLOAT: 1e-6, TensorProto.BFLOAT16: 2**-7}


def origin(tensor, stored, folded):
    """The name of the stored tensor that a graph's `tensor` was made from, its gains, and whether it was transposed."""
    values = numpy_helper.to_array(tensor).astype(np.float32)
    for name, exact in folded.items():
        for turned, candidate in enumerate([exact, exact.T][: 1 + (exact.ndim == 2)]):
            if candidate.shape == values.shape and np.allclose(values, candidate, ROUNDING[tensor.data_type], 0):
                source, axes = stored[name].astype(np.float64), tuple(range(1, exact.ndim))
                gains = (exact * source).sum(axes, keepdims=True) / (source**2).sum(axes, keepdims=True).clip(1e-30)
                if np.allclose(source * gains, exact, 1e-5, 1e-9):
                    return name, gains.astype(np.float32), turned
    return None


def leave_out_weights(graph, stored, folded):
    nodes = []
    for tensor in [tensor for tensor in graph.initializer if len(tensor.dims) > 1 and tensor.data_type in ROUNDING]:
        if found := origin(tensor, stored, folded):
            name, gains, turned = found
            gain, scaled, ordered, made = (f"{tensor.name}/{step}" for step in ("gain", "scaled", "ordered", "made"))
            for node in graph.node:
                node.input[:] = [made if given == tensor.name else given for given in node.input]
            nodes.append(helper.make_node("Mul", [name, gain], [scaled]))
            nodes.append(
                helper.make_node("Transpose", [scaled], [ordered], perm=[1, 0] if turned else range(gains.ndim))
            )
            nodes.append(helper.make_node("Cast", [ordered], [made], to=tensor.data_type))
            if name not in (given.name for given in graph.input):
                graph.input.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, stored[name].shape))
            graph.initializer.remove(tensor)
            graph.initializer.append(numpy_helper.from_array(gains, gain))
    nodes += graph.node
    del graph.node[:], graph.value_info[:]
    graph.node.extend(nodes)


def prebuild():
    stored, fused = load_file(BUNDLED), for_inference(configured(BUNDLED), "fp32").state_dict()
    folded = {name: tensor.numpy() for name, tensor in fused.items() if name in stored}
    folded = {name: values for name, values in folded.items() if values.shape == stored[name].shape}
    for stale in ASSETS.glob("*.onnx"):
        stale.unlink()
    for precision in ("fp32", "bf16"):
        with TemporaryDirectory() as folder:
            write_onnx(PixelPipeline(for_inference(configured(BUNDLED), precision)), path := Path(folder, "model.onnx"))
            model = onnx.load(path)
        leave_out_weights(model.graph, stored, folded)
        onnx.checker.check_model(model)
        onnx.save(model, prebuilt_file(sha256(BUNDLED), precision))


if __name__ == "__main__":
    prebuild()
