"""Compare distillation, re-ranking and the flow head with the defaults, at a size that a CPU can afford.

python scripts/method_study.py DATA BACKBONE OUTPUT

BACKBONE is a trained model of variant A, whose backbone every student starts from. Finished runs are not repeated.
"""

import os
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

import lineae
from lineae.core import write_json
from lineae.data.convert import write_dataset
from lineae.data.dataset import read_split
from lineae.evaluation.reports import text_table
from lineae.runtime.devices import cpu_threads
from lineae.study.comparison import compare, save_study

SEEDS = 1, 2, 3
# Validating only at the end keeps the validation images from choosing an epoch.
SIZE = {"input_size": 192, "num_queries": 150, "batch_size": 4, "steps": 500, "eval_interval": 1000}
QUESTIONS = {  # each with its score, and its runs, of which the first is the baseline
    "distillation": ("sap10", "labels", "taught", "taught-features"),
    "unlabelled": ("sap10", "quarter", "quarter-unlabelled"),
    "reranking": ("sap5", "published", "published-reranked"),
    "flow": ("sap10", "labels", "flow"),
    "flow-against-twice-the-steps": ("sap10", "labels-twice", "flow"),
}


def set_aside_a_quarter(data, root):
    """Every fourth training image keeps its labels."""
    train = read_split(data, "train")
    write_dataset({"train": train.subset(range(0, len(train), 4)), "val": read_split(data, "val")}, root / "quarter")
    (root / "unlabelled").mkdir()
    for path in (Path(path) for number, path in enumerate(train.paths) if number % 4):
        os.symlink(path.absolute(), root / "unlabelled" / path.name)


def stages(data, backbone, root):
    """Lists of runs by name, each of which needs only those of the lists before it."""
    student = {"data": data, "variant": "a", "init_backbone_checkpoint": backbone}
    taught = student | {"distill_teacher_checkpoint": root / "teacher", "distill_allow_unqualified_teacher": True}
    few = {"data": root / "quarter"}
    unlabelled = {"distill_teacher_checkpoint": root / "quarter-teacher", "distill_unlabelled": root / "unlabelled"}
    teacher = {"input_size": 256, "least_crop": 0.55, "backbone_trainable_layers": 0}
    yield {"teacher": teacher | {"data": data}, "quarter-teacher": teacher | few}
    runs = {
        "published": student | {"recipe": "published", "multi_scale": False},
        "flow": student | {"head": "flow"},
        "taught": taught,
        "taught-features": taught | {"distill_feature_weight": 1},
        "quarter-unlabelled": taught | few | unlabelled | {"distill_weight": 0},
        "labels-twice": student | {"steps": 2 * SIZE["steps"]},
        "labels": student,
        "quarter": student | few,
    }
    yield {f"{name}-seed{seed}": options | {"seed": seed} for seed in SEEDS for name, options in runs.items()}
    reranked = {"data": data, "stage": "quality", "steps": 600}
    yield {
        f"published-reranked-seed{seed}": reranked | {"init_checkpoint": root / f"published-seed{seed}", "seed": seed}
        for seed in SEEDS
    }


def train_and_score(root, name, options):
    torch.set_num_threads(1)  # small networks gain more from a process for each core
    if not (report := root / "reports" / f"{name}.json").exists():
        run = lineae.train(output_dir=root / name, validation_render_count=0, num_workers=0, **SIZE | options)
        write_json(report, lineae.evaluate(lineae.load(run, backend="torch"), options["data"]))


def study(data, backbone, root):
    if not (root / "quarter").exists():
        set_aside_a_quarter(data, root)
    with ProcessPoolExecutor(cpu_threads()) as pool:
        for runs in stages(data, backbone, root):
            list(pool.map(train_and_score, [root] * len(runs), runs, runs.values()))
    for question, (metric, *groups) in QUESTIONS.items():
        reports = [root / "reports" / f"{group}-seed{seed}.json" for group in groups for seed in SEEDS]
        save_study(found := compare(reports, metric=metric, baseline=groups[0]), root / f"report-{question}")
        print(question, metric, text_table(found["groups"]), text_table(found["paired"]), sep="\n")


if __name__ == "__main__":
    study(*sys.argv[1:3], Path(sys.argv[3]))
