"""A user's script that touches every dependency. It has no `__main__` guard, and trains with loader processes."""

import sys

import av
import numpy as np
from PIL import Image

import lineae
from lineae.cli.__main__ import main

detector, photo = lineae.load(), Image.open(lineae.SAMPLE)
lines = detector.predict(photo)
assert len(lines) > 20 and detector.predict(sys.argv[1]).height == 96
for suffix in ("avif", "webp", "tif"):
    photo.save(f"photo.{suffix}")
    assert len(detector.predict(f"photo.{suffix}")) > 20
for suffix in ("dxf", "svg", "png"):
    lines.save(f"lines.{suffix}")

with av.open("phone.mp4", "w") as file:
    stream = file.add_stream("libx264", 10, width=128, height=96)
    stream.set_display_rotation(-90)
    file.mux([*stream.encode(av.VideoFrame.from_ndarray(np.zeros((96, 128, 3), np.uint8))), *stream.encode()])
assert main(["predict", "phone.mp4"]) == 0 and next(detector.stream("output/phone_lines.mp4")).height == 128

assert main(["data", "synth", "objects", "--output", "set", "--count", "4", "--val-count", "2", "--size", "128"]) == 0
run = lineae.train("set", steps=2, batch_size=2, input_size=128, num_workers=1)
assert "f1" in lineae.evaluate(lineae.load(run, backend="torch"), "set", plot="curve.png")
lineae.export(None, "model.onnx", preprocess=True, input_size=256)
assert len(lineae.load("model.onnx", backend="onnxruntime").predict(photo)) > 10
