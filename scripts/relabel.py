"""Make the bundled model's training labels: a model's consensus over many views, merged with any earlier labels.

python scripts/relabel.py MODEL DATA_SET PHOTOS OUTPUT

The training split of DATA_SET has the labels of another model. PHOTOS is a folder of images without labels.
"""

import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from tqdm.auto import tqdm

import lineae
from lineae.data.convert import write_dataset
from lineae.data.dataset import read_split
from lineae.data.split import Labels, Record, Split
from lineae.io.images import read_image
from lineae.runtime.interface import Detections
from lineae.runtime.tta import merge_views

VIEWS = {512: (1, -1), 640: (-1, 1), 768: (1, 1)}  # each input size with its flip; twelve views label no better
MOST_LINES = 400  # the faint ones teach how to rank faint lines, which decides the score on busy images


def consensus(detectors, rgb):
    views = []
    for detector, (x, y) in zip(detectors, VIEWS.values()):
        found = next(detector.detect([np.ascontiguousarray(rgb[::y, ::x])])).select(slice(600))
        views.append(found._replace(lines=0.5 + (found.lines - 0.5) * [x, y, x, y]))
    return merge_views(views)


def label(detectors, path, earlier):
    """An image's record, and the scores that the model alone would have given it."""
    rgb = read_image(path)
    size, views = rgb.shape[1::-1], [consensus(detectors, rgb)]
    if earlier:
        views.append(Detections(earlier.lines / (size * 2), earlier.scores, earlier.classes))
    lines, scores, _ = (merge_views(views) if earlier else views[0]).select(slice(MOST_LINES))
    return Record(path, size, Labels.of(lines * (size * 2), 0, scores)), views[0].scores[:MOST_LINES]


def relabel(model, labelled, photos, output):
    detectors = [lineae.load(model, input_size=side) for side in VIEWS]
    jobs = [(record.path, record.labels) for record in read_split(labelled, "train")]
    count = len(jobs)
    jobs += [(path, None) for path in sorted(Path(photos).iterdir())]
    with ThreadPoolExecutor(2) as pool:
        records, alone = zip(*tqdm(pool.map(partial(label, detectors), *zip(*jobs)), "labelling", len(jobs)))
    # A line that only one of two models finds has its score halved. One model's scores are mapped to the same scale.
    scales = alone[:count], [record.labels.scores for record in records[:count]]
    own, merged = (np.quantile(np.concatenate(scores), np.linspace(0, 1, 200)) for scores in scales)
    for record in records[count:]:
        record.labels.scores[:] = np.interp(record.labels.scores, own, merged)
    write_dataset({"train": replace(Split.of(records, Path(output)), model_labelled=True)}, output)


if __name__ == "__main__":
    relabel(*sys.argv[1:])
