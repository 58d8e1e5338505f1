"""Random labelled scenes, written down in each tool's format as that tool documents it."""

import json
from typing import NamedTuple

import numpy as np
from PIL import Image
from scipy.io import savemat

WIDTH, HEIGHT, NAMES = 160, 120, ["rod", "Bolt", "écrou"]
SIZE = np.array([WIDTH, HEIGHT])


class Drawn(NamedTuple):
    kind: str  # line, outside or box
    name: str
    ends: np.ndarray  # [2, 2]

    @property
    def corners(self):
        """A thin rectangle around the line."""
        first, second = self.ends
        across = (second - first)[::-1] * [-1, 1] / np.linalg.norm(second - first)
        return np.array([first - across, second - across, second + across, first + across])


def scenes(seed):
    """For each split and image name, its shapes. The same image names are used in every split."""
    rng = np.random.default_rng(seed)

    def drawn(kind):
        low = rng.uniform(5, 50, 2).round(1) + (kind == "outside") * np.array([WIDTH + 10, 0])
        return Drawn(kind, NAMES[rng.integers(3)], np.array([low, low + rng.uniform(20, 60, 2).round(1)]))

    kinds = ["line", "line", "line", "box", "outside"]
    return {
        part: {
            f"im{n}": [drawn("line"), *map(drawn, rng.choice(kinds, rng.integers(4)))]
            for n in range(rng.integers(1, 4))
        }
        for part in ("train", "val", "test")
    }


def text(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content), "utf-8")


def numbers(values):
    return " ".join(f"{value:.6f}" for value in np.ravel(values))


def yolo(folder, images, pose=False):
    splits = "train: ../train/images\nval: ../val/images\ntest: ../test/images\n"
    text(folder.parent / "data.yaml", f"{splits}names: {NAMES}\n" + "kpt_shape: [2, 3]\n" * pose)
    for name, shapes in images.items():
        rows = []
        for shape in shapes:
            box, ends = np.array([shape.ends.mean(0), np.ptp(shape.ends, axis=0)]) / SIZE, shape.ends / SIZE
            keypoints = np.column_stack([ends, [2, 0 if shape.kind == "box" else 1]])
            values = [*box.flat, *keypoints.flat] if pose else box if shape.kind == "box" else shape.corners / SIZE
            rows.append(f"{NAMES.index(shape.name)} {numbers(values)}\n")
        text(folder / f"labels/{name}.txt", "".join(rows))


def yolo_pose(folder, images):
    yolo(folder, images, pose=True)


def dota(folder, images):
    text(folder.parent / "classes.txt", "\n".join(NAMES))
    for name, shapes in images.items():
        text(folder / f"labelTxt/{name}.txt", "".join(f"{numbers(s.corners)} {s.name} 0\n" for s in shapes))


def labelme(folder, images):
    text(folder.parent / "labels.txt", "\n".join(["__ignore__", *NAMES]))
    for name, shapes in images.items():
        kinds = ["rectangle" if shape.kind == "box" else "line" for shape in shapes]
        drawn = [{"label": s.name, "points": s.ends.tolist(), "shape_type": kind} for s, kind in zip(shapes, kinds)]
        facts = {"imagePath": f"{name}.png", "imageData": None, "imageWidth": WIDTH, "imageHeight": HEIGHT}
        text(folder / f"images/{name}.json", {"version": "5.5.0", "shapes": drawn} | facts)


def cvat(folder, images):
    rows = ["<annotations><meta><task><labels>", *(f"<label><name>{name}</name></label>" for name in NAMES)]
    rows.append("</labels></task></meta>")
    for name, shapes in images.items():
        rows.append(f'<image name="{name}.png" width="{WIDTH}" height="{HEIGHT}">')
        for kind, label, ((x1, y1), (x2, y2)) in shapes:
            box, line = f'box xtl="{x1}" ytl="{y1}" xbr="{x2}" ybr="{y2}"', f'polyline points="{x1},{y1};{x2},{y2}"'
            rows.append(f'<{box if kind == "box" else line} label="{label}"/>')
        rows.append("</image>")
    text(folder / "annotations.xml", "\n".join([*rows, "</annotations>"]))


def coco(folder, images):
    annotations = []
    for number, shapes in enumerate(images.values()):
        for shape in shapes:
            bbox = [*shape.ends[0], *np.ptp(shape.ends, axis=0)]
            ways = (
                {"segmentation": [shape.corners.ravel().tolist()]},
                {"keypoints": [*shape.ends[0], 2, *shape.ends[1], 2]},
            )
            way = {} if shape.kind == "box" else (*ways, {"line": bbox})[len(annotations) % 3]
            annotations.append({"image_id": number, "category_id": 9 - NAMES.index(shape.name), "bbox": bbox} | way)
    listed = [{"id": n, "file_name": f"{name}.png", "width": WIDTH, "height": HEIGHT} for n, name in enumerate(images)]
    categories = [{"id": 9 - number, "name": name} for number, name in enumerate(NAMES)]
    document = {"line_format": "xy_dxdy_v1", "images": listed, "annotations": annotations, "categories": categories}
    text(folder / "labels.json", document)


def label_studio(folder, images):
    def result(shape):
        (x, y), (u, v) = ends = 100 * shape.ends / SIZE
        if shape.kind == "box":
            return {"value": {"x": x, "y": y, "width": u - x, "height": v - y, "rectanglelabels": [shape.name]}}
        return {"value": {"vertices": [{"x": x, "y": y} for x, y in ends], "vectorlabels": [shape.name]}}

    tasks = [
        {
            "data": {"image": f"/data/upload/1/0badcafe-{name}.png"},
            "annotations": [{"result": list(map(result, shapes))}],
        }
        for name, shapes in images.items()
    ]
    text(folder / "project.json", tasks)


def hawp(folder, images):
    lines = {name: [shape.ends.ravel().tolist() for shape in shapes] for name, shapes in images.items()}
    text(
        folder / "labels.json",
        [{"filename": f"{name}.png", "width": WIDTH, "height": HEIGHT, "lines": lines[name]} for name in images],
    )


def lcnn(folder, images):
    for name, shapes in images.items():
        ends = np.array([shape.ends / SIZE * 128 for shape in shapes])[..., ::-1]
        np.savez(folder / f"images/{name}_label.npz", lpos=np.pad(ends, [(0, 0), (0, 0), (0, 1)]))


def york(folder, images):
    for name, shapes in images.items():
        savemat(folder / f"images/{name}LinesAndVP.mat", {"lines": np.vstack([shape.ends for shape in shapes])})


def predictions(folder, images):
    rows = [
        {"source": f"images/{name}.png", "width": WIDTH, "height": HEIGHT, "class_names": NAMES}
        | {"lines": [shape.ends.ravel().tolist() for shape in shapes], "scores": [0.9] * len(shapes)}
        | {"classes": [NAMES.index(shape.name) for shape in shapes]}
        for name, shapes in images.items()
    ]
    text(folder / "lines.jsonl", "".join(json.dumps(row) + "\n" for row in rows))


WITH_BOXES = (yolo, yolo_pose, labelme, cvat, coco, label_studio)
WITHOUT_CLASSES = (hawp, lcnn, york)
TOOLS = (*WITH_BOXES, dota, predictions, *WITHOUT_CLASSES)


def write_source(tool, root, seed):
    """Write a source, and return the scenes that it describes."""
    parts, rng = scenes(seed), np.random.default_rng(seed)
    for part, images in parts.items():
        (root / part / "images").mkdir(parents=True)
        for name, shapes in images.items():
            noise = rng.integers(0, 256, (12, 16), np.uint8)
            Image.fromarray(noise).resize((WIDTH, HEIGHT), 0).save(root / part / f"images/{name}.png")
            shapes = [shape for shape in shapes if tool in WITH_BOXES or shape.kind != "box"]
            images[name] = [shape._replace(name="line") for shape in shapes] if tool in WITHOUT_CLASSES else shapes
        tool(root / part, images)
    return parts
