import itertools
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import lit_vision
from lit_vision import ViTClassifier
from lit_vision.checkpoint.run_migrations import migrate_summary
from lit_vision.data.preprocess import Preprocess
from lit_vision.data.sampler import PADDING, EvalSampler, get_evaluated_indices
from lit_vision.metrics.intervals import compute_wilson_interval
from lit_vision.reporting import html as html_pages
from lit_vision.reporting import report_data, run_outputs
from lit_vision.reporting.diagnostics import diagnose_run
from lit_vision.reporting.run_record import FinishedRun
from tests.samples import (
    COLORS,
    PROJECT_ROOT,
    TINY_RUN_ARGS,
    generate_image,
    read_summary,
    write_classes,
    write_image,
)


def read_page(path):
    return Path(path).read_text(encoding="utf-8")


def test_fit_writes_an_offline_page_that_report_reproduces(cli, finished_run):
    html = read_page(finished_run / "report.html")
    assert "95% interval 84.5% to 100.0%, on 21 images" in html
    assert all(uri.startswith("data:") for uri in re.findall(r'(?:src|href)="([^"]*)"', html))
    # The data has only two validation images per class.
    assert re.findall('class="finding"><b>(.*?)<', html) == ["Data warning."]
    assert f"fit --config {finished_run}/config.yaml" in html
    cli("report", finished_run, "--output", "again.html")
    assert read_page("again.html") == html


@pytest.mark.parametrize("split", ["test", "val"])
def test_errors_come_from_the_best_checkpoint_and_names_are_escaped(cli, split):
    names = ["<script>a", 'b" onload="x', "$c^$ & {{7*7}}"]
    for seed, split_directory in enumerate({"train", "val", split}):
        write_classes(Path("data", split_directory), count=12, seed=seed, names=names, size=(8, 8))
    write_image(Path("data", split, names[0], "<i>.png"), generate_image(1, 99))
    cli("fit", *TINY_RUN_ARGS, "--trainer.max_epochs", 6, "--data.source", "data", "--run_dir", "<u>")
    (error,) = FinishedRun(Path("<u>")).report_data["mistakes"]
    assert (Path(error["path"]).name, error["label"], error["predicted"]) == ("<i>.png", *names[:2])
    assert error["confidence"] == pytest.approx(lit_vision.load("<u>")(error["path"])[0].confidence, abs=1e-5)
    cli("report", "<u>", "<u>", "--output", "both.html")
    for html in (read_page("<u>/report.html"), read_page("both.html")):
        assert not re.search('<script|<i>|<u>|" onload', html)
    assert "&lt;script&gt;a" in read_page("<u>/report.html")


def test_fit_completes_when_the_report_fails_and_report_retries_it(cli, tiny_run_args, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(run_outputs, "collect_report_data", lambda *_: 1 / 0)
        assert "no report was written" in cli("fit", *tiny_run_args, "--run_dir", "run").out
    assert read_summary("run")["test"]["count"] == 21
    cli("report", "run")
    assert "Accuracy by confidence" in read_page("report.html")


def test_a_format_1_run_without_its_data_gets_a_shorter_page(cli):
    shutil.copytree(PROJECT_ROOT / "tests/checkpoint/format_1", "old")
    assert "has not finished" in cli("report", "old/run", status=2).err
    assert "not a run directory" in cli("report", "old", status=2).err
    cli("fit", "--ckpt_path", "old/run", "--data.source", "old/data")
    shutil.rmtree("old/data")
    Path("old/run/evidence.json").unlink()
    cli("report", "old/run")
    assert "Test accuracy" in read_page("report.html")


def test_a_format_1_summary_gets_its_warnings_and_last_validation():
    summary = {"val": {"acc": 0.9, "loss": 0.3, "count": 40}}
    metric_rows = {20: {"val/acc": "0.5"}, 10: {"val/acc": "0.9"}, 30: {"val/acc": ""}}
    migrate_summary(summary, {"leaks": {"test": 2}}, metric_rows)
    assert summary == {
        "val": {"acc": 0.9, "loss": 0.3, "count": 40},
        "last_val": {"acc": 0.5, "loss": 0.3, "count": 40},
        "warnings": ["2 test images are also in an earlier split"],
        "train_sample": 1000,
    }


def test_a_comparison_lists_only_the_settings_that_differ(cli, tiny_run_args, finished_run):
    cli("fit", *tiny_run_args, "--model.lr", "1e-5", "--run_dir", "slow")
    cli("report", finished_run, "slow")
    table = read_page("report.html").partition("Settings that differ")[2]
    assert re.findall(r'<tr><td style="text-align: left">(.*?)<', table) == ["model.lr", "trainer.max_epochs"]
    assert "Different data" not in read_page("report.html")
    assert "The loss is at chance level" in read_page("slow/report.html")


def test_findings_require_statistical_significance(finished_run):
    run = FinishedRun(finished_run)
    run.summary["warnings"] = []
    run.rows[20] |= {"train/acc": "1", "val/acc": "0.7"}
    assert diagnose_run(run) == []  # not significant with six images
    run = FinishedRun(finished_run)
    run.summary["warnings"] = []
    run.rows[20] |= {"train/acc": "1", "val/acc": "0.7"}
    run.summary["val"]["count"] = run.summary["train_sample"] = 500
    run.report_data["confusion"] = [[0, 0, 7], [1, 1, 7], [2, 1, 7]]
    assert [title for title, _ in diagnose_run(run)] == ["Overfitting", "A class is never predicted"]
    assert "predicts blue for no test image" in diagnose_run(run)[1][1]
    assert [(row.recall, row.precision) for row in run.class_metrics] == [(1, 1), (1, 0.5), (0, None)]


def test_page_size_is_bounded_with_a_thousand_classes(finished_run):
    run = FinishedRun(finished_run)
    run.classes = [f"class {index}" for index in range(1000)]
    run.report_data["confusion"] = [
        [label, (label * step) % 1000, 5] for label in range(1000) for step in (1, 3, 7)
    ]
    html = html_pages.render_run_page(run)
    assert len(html) < 600_000
    assert "The other 980" in html


def test_wilson_interval_matches_published_values():
    assert compute_wilson_interval(81 / 263, 263) == pytest.approx((0.2553, 0.3662), abs=1e-4)
    assert compute_wilson_interval(0, 20) == pytest.approx((0, 0.1611), abs=1e-4)


def test_flops_match_a_manual_count():
    model = ViTClassifier(COLORS, Preprocess(8), patch_size=2, width=16, depth=2, heads=2, pool="mean").eval()
    block_multiply_adds = 16 * 12 * 16**2 + 2 * 16**2 * 16
    assert report_data.profile_model(model)["flops"] == 2 * (16 * 12 * 16 + 2 * block_multiply_adds + 16 * 3)


@pytest.mark.parametrize("world_size", [1, 2, 3])
@pytest.mark.parametrize("limit", [1, 2, 99])
def test_evaluated_indices_match_the_sampler_for_any_world_size_and_batch_limit(world_size, limit):
    for indices in (np.arange(100, 100 + count) for count in range(1, 30)):
        rank_batches = [list(EvalSampler(indices, 6, rank, world_size))[:limit] for rank in range(world_size)]
        expected = [
            index
            for batches in rank_batches
            for batch in batches
            for index in batch.indices
            if index != PADDING
        ]
        assert get_evaluated_indices(indices, len(expected), world_size).tolist() == expected


def test_a_failed_saliency_map_omits_only_that_example(cli, tiny_run_args, monkeypatch):
    compute_saliency_maps = report_data.compute_saliency_maps
    call_indices = itertools.count()

    def fail_every_third_call(*args):
        if next(call_indices) % 3 == 0:
            raise RuntimeError("no gradients")
        return compute_saliency_maps(*args)

    monkeypatch.setattr(report_data, "compute_saliency_maps", fail_every_third_call)
    cli("fit", *tiny_run_args, "--run_dir", "run")
    assert read_page("run/report.html").count('alt="rollout"') == 2


def test_advice_omits_settings_that_are_already_enabled(finished_run):
    def get_advice(balanced):
        run = FinishedRun(finished_run)
        run.summary["warnings"] = []
        run.balanced = balanced
        run.metrics |= {"acc": 0.9, "count": 220}
        run.report_data["train_counts"] = [500, 500, 40]
        run.report_data["confusion"] = [[0, 0, 100], [1, 1, 100], [2, 1, 15], [2, 2, 5]]
        return dict(diagnose_run(run))["Low recall on a rare class"]

    assert re.search(r"blue \(25%\).*--data.balance true", get_advice(False))
    assert "already enabled" in get_advice(True)


def test_evaluating_new_data_prints_class_metrics_and_writes_a_page(cli, finished_run):
    write_classes(Path("new"), count=6, seed=5, names=COLORS[:2], size=(8, 8))
    write_image(Path("new/red/odd.png"), generate_image(1, 99))
    for _ in range(2):
        output = cli("test", "--ckpt_path", finished_run, "--data.source", "new", "--output", "new.html").out
    assert re.search(r"red +7 +85.7% +100.0% +green\ngreen +6 +100.0% +85.7%\n", output)
    assert output.endswith("(13 images)\n")
    assert re.search(r"on 13 images.*odd.png", read_page("new.html"), re.S)
    assert (
        "--overwrite"
        in cli("test", "--ckpt_path", finished_run, "--output", finished_run / "report.html", status=2).err
    )
