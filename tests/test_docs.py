import json
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from lit_vision.data.readers import shapes
from scripts.generate_settings_reference import OUTPUT_PATH, generate_reference
from tests.samples import PROJECT_ROOT, generate_image, read_docs_example, write_classes

NOTEBOOK_PATH = PROJECT_ROOT / "notebooks/vit_tutorial.ipynb"
MANUAL_PAGES = [PROJECT_ROOT / "README.md", *sorted((PROJECT_ROOT / "docs").glob("*.md"))]


def run_example(page, containing="from lit_vision import"):
    namespace = {}
    exec(read_docs_example(page, containing), namespace)
    return namespace


def test_plain_trainer_example_runs(monkeypatch):
    monkeypatch.setattr(shapes, "COUNTS", {"train": 120, "val": 12, "test": 18})
    assert run_example("python.md")["scores"][0]["test/count"] == 18


@pytest.mark.slow
def test_feature_map_example_returns_the_documented_shapes(cli, tiny_data):
    flags = [
        *("--model.pretrained", False, "--data.image_size", 224, "--data.batch_size", 1),
        *("--model.train_blocks", 0),
    ]
    flags += ["--data.source", tiny_data, "--data.num_workers", 0, "--run_dir", "runs/my_swin"]
    cli("fit", "--config", "swin_flowers", "--config", "debug", *flags)
    generate_image(0, 0, (300, 200)).save("photo.jpg")
    feature_shapes = [tuple(features.shape[1:]) for features in run_example("finetuning.md")["maps"]]
    assert feature_shapes == [(96, 56, 56), (192, 28, 28), (384, 14, 14), (768, 7, 7)]


def test_predictor_example_runs(finished_run):
    shutil.copytree(finished_run, "runs/my_run")
    write_classes(Path("photos"), count=2)
    generate_image(1, 0).save("photo.jpg")
    namespace = run_example("using.md", "lit_vision.load")
    assert (namespace["result"].label, namespace["features"].shape) == ("green", (6, 16))


@pytest.mark.slow
def test_readme_make_targets_run(cli, tiny_data):
    """Run the command that make prints for each target, on a small dataset and without downloads."""
    targets = re.findall(r"^make ([\w-]+)", (PROJECT_ROOT / "README.md").read_text(encoding="utf-8"), re.M)
    assert targets == ["demo", "finetune", "train-fast", "test"]
    for target in targets:
        dry_run = ["make", "-n", "-o", ".venv/.ready", "--no-print-directory", "-C", PROJECT_ROOT, target]
        arguments = shlex.split(subprocess.run(dry_run, capture_output=True, text=True, check=True).stdout)
        if target == "test":
            assert "pytest" in arguments
            continue
        overrides = ["--config", "debug", "--data.source", tiny_data, "--data.batch_size", 2]
        overrides += ["--data.image_size", 28 if target == "finetune" else 32]
        if "finetune" in target:
            overrides += ["--model.pretrained", False]
        assert "Finished" in cli(*arguments[arguments.index("lit_vision") + 1 :], *overrides).out


def test_settings_reference_is_current():
    assert OUTPUT_PATH.read_text(encoding="utf-8") == generate_reference(), "run `make docs`"


def test_model_and_data_flags_in_the_manual_exist():
    flag_pattern = r"--((?:model|data)\.[\w.]*\w)"
    settings = set(re.findall(flag_pattern, OUTPUT_PATH.read_text(encoding="utf-8")))
    settings.add("model.aux_weight")  # of the subclass in extending.md
    for page in MANUAL_PAGES:
        for flag in re.findall(flag_pattern, page.read_text(encoding="utf-8")):
            assert re.sub(r"_args\..*", "_args", flag) in settings, f"{page.name}: --{flag}"


def test_notebook_is_committed_without_outputs():
    cells = json.loads(NOTEBOOK_PATH.read_bytes())["cells"]
    assert not any(cell.get("outputs") for cell in cells)


@pytest.mark.slow
def test_notebook_runs_trains_its_model_and_draws_its_figures():
    notebook = NotebookClient(nbformat.read(NOTEBOOK_PATH, as_version=4)).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    text = "".join(output.get("text", "") for output in outputs)
    assert float(re.search(r"test accuracy: ([\d.]+)%", text)[1]) > 95
    similarities = dict(re.findall(r"at a distance of (\d+): (\S+)", text))
    assert float(similarities["1"]) > float(similarities["4"])
    assert sum("image/png" in output.get("data", {}) for output in outputs) == 4


def test_relative_links_and_anchors_resolve():
    for page in [*MANUAL_PAGES, PROJECT_ROOT / "CHANGELOG.md", NOTEBOOK_PATH]:
        for target in re.findall(r"\]\((?!http)([^)]+)", page.read_text(encoding="utf-8")):
            name, _, anchor = target.partition("#")
            path = page.parent / name if name else page
            assert path.exists(), f"{page.name}: {target}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8").lower(), re.M)
                anchors = [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]
                assert anchor in anchors, target
