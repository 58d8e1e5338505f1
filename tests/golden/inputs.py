"""The inputs of the golden cases. They come from SHAKE-128, so no release of torch or NumPy can change them."""

import hashlib
import math

import numpy as np
import torch


def uniform(label, *shape):
    """Numbers from -1 to 1 that depend only on the `label`."""
    stream = hashlib.shake_128(label.encode()).digest(2 * math.prod(shape))
    return (np.frombuffer(stream, "<i2") / np.float32(2**15)).reshape(shape)


def parameter(name, shape):
    """Values of about the size that a trained tensor of this kind has, so that every layer affects the output."""
    values = uniform(name, *shape)
    if name.endswith("periods"):
        return np.float32([100 ** (n / 16) for n in range(16)])
    if len(shape) > 1:
        gain = 4 if name.endswith("enc_out_bbox_embed.layers.2.weight") else 1  # long proposals, whose points spread
        return values * np.float32(gain * math.sqrt(3 / math.prod(shape[1:])))
    if name.endswith(("weight", "running_var", "scale", "gamma")):
        return 1 + values / 4
    return values / 4


def checkpoint(variant, layout):
    """A checkpoint as the reference writes them. Each row of the `layout` is a tensor's name, then its shape."""
    shapes = {name: tuple(map(int, sides)) for name, *sides in map(str.split, layout)}
    return {"variant": variant, "model": {name: torch.tensor(parameter(name, shape)) for name, shape in shapes.items()}}


def image():
    """Overlapping rectangles and a slanted band. It is wide enough for some cells to lie within 1% of its border."""
    pixels, (rows, columns) = uniform("texture", 3, 96, 416) / 2, np.mgrid[:96, :416]
    for number, (x, y) in enumerate(((uniform("corners", 12, 2) + 1) * [180, 32]).astype(int)):
        pixels[:, y : y + 30, x : x + 55] += uniform(f"colour {number}", 3, 1, 1)
    pixels[:, abs(columns - 3 * rows - 40) < 8] += 1
    return torch.tensor(pixels)[None]


def scored_lines(who):
    """The true lines of three images, and 40 predictions for each, as lines and logits. Most are near a true line."""
    truth = [0.5 + 0.45 * uniform(f"truth {count}", count, 4) for count in (9, 4, 14)]
    errors = 0.04 * uniform(f"{who} errors", 3, 40, 4) * uniform(f"{who} spread", 3, 40, 1)
    lines = np.stack([true[np.arange(40) % len(true)] for true in truth]) + errors
    lines[:, ::3] = lines[:, ::3][..., [2, 3, 0, 1]]
    lines[:, 30:] = 0.5 + 0.5 * uniform(f"{who} strays", 3, 10, 4)
    return [true.tolist() for true in truth], {"lines": lines.tolist(), "logits": (3 * uniform(who, 3, 40, 1)).tolist()}
