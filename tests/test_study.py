"""A whole study at the smallest size: teacher, qualification, students, evaluation, export, benchmark and report."""

import json

import pytest

from lineae.data.synthetic import synthesise


@pytest.mark.slow
def test_a_tiny_plan_from_start_to_finish(command, tmp_path):
    synthesise("scenes", tmp_path / "scenes", count=4, val_count=4, size=256)
    study = ["--data", "scenes", "--output-root", "study", "--teacher", "default", "--baseline", "a", "--students", "a"]
    study += ["--seeds", 42, "--iterations", 3, "--device", "cpu", "--options", "epochs=2", "batch_size=2"]
    study += ["input_size=256", "lr=1e-5"]
    # A variant starts from random weights here, and the plan keeps the option from a checkpoint.
    study += ["pretrained=False"]

    script = command("study", "plan", *study).stdout.splitlines()
    command(*script[1].split()[1:], "--max-train-steps", 1)  # as if the first training had been interrupted
    done = command("study", "run", *study)
    assert f"ran {len(script) // 2} of" in done.stdout and "ran 0 of" in command("study", "run", *study).stdout

    report = json.loads((tmp_path / "study/report-core/study.json").read_text())
    assert [(row["run"], row["seed"], row["p50_ms"] > 0) for row in report["runs"]] == [
        ("a-seed42", 42, True),
        ("a-distill-seed42", 42, True),
    ]
    assert report["paired"][0]["against"] == "a" and (tmp_path / "study/onnx/a-distill-seed42.onnx").exists()
    taught = json.loads((tmp_path / "study/a-distill-seed42/log.jsonl").read_text().splitlines()[-1])["train"]
    assert taught["Distillation/matches"] > 0 and taught["loss_kd_line"] > 0
    assert (
        "# a-seed42"
        in command("study", "card", "--model", "study/a-seed42", "--study", "study/report-core/study.json").stdout
    )
