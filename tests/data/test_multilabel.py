import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lit_vision import ImageData
from lit_vision.data.multilabel import compute_strata
from lit_vision.data.splits.holdout import SplitInputs
from lit_vision.support.errors import InputError
from tests.data.suggestions import apply_suggestions
from tests.samples import COLORS, encode_image, generate_multilabel_sample, write_image

SAMPLES = [generate_multilabel_sample(index) for index in range(16)]
EXPECTED_LABELS = ["|".join(sorted(names)) for _, names in SAMPLES]
VEHICLES = [f"{color} {vehicle}" for color in ("black", "blue", "red") for vehicle in ("bus", "car")]


def read_labels(source, **settings):
    index = ImageData(source, multi_label=True, **settings).index
    return [index.get_label(row) for row in range(len(index))]


def write_label_file(name, header, format_row):
    lines = [header] if header else []
    for index, (image, names) in enumerate(SAMPLES):
        write_image(Path("data", f"{index:02}.png"), image)
        lines.append(format_row(f"{index:02}.png", names))
    Path("data", name).write_text("\n".join(lines))
    return Path("data", name)


def write_cycling_values(name, header, template, values):
    """Write a label file whose rows cycle through `values`."""
    return write_label_file(
        name, header, lambda path, _: template % (path, values[int(path[:2]) % len(values)])
    )


LABEL_FILES = {
    "bars": ("a.csv", "path,labels", lambda path, names: f"{path},{' | '.join(names)}"),
    "semicolons": ("a.csv", "path,labels", lambda path, names: f"{path},{';'.join(names) or 'None'}"),
    "commas": ("a.csv", "path,tags", lambda path, names: f'{path},"{", ".join(names)}"'),
    "spaces": ("a.csv", "image_name,tags", lambda path, names: f"{path},{' '.join(names)}"),
    "pandas": ("a.csv", "path,labels", lambda path, names: f'{path},"{names}"'),
    "numpy": ("a.csv", "path,labels", lambda path, names: f'{path},"{np.array(names)}"'),
    "json": ("a.jsonl", "", lambda path, names: json.dumps({"file_name": path, "labels": names})),
    "columns": (
        "a.csv",
        "path,red,green,blue,camera",
        lambda path, names: ",".join([path, *(str(float(name in names)) for name in COLORS), "x"]),
    ),
    "long": (
        "a.csv",
        "path,label",
        lambda path, names: "\n".join(f"{path},{name}" for name in names or [""]),
    ),
}


@pytest.mark.parametrize("form", LABEL_FILES)
def test_all_label_file_forms_are_equivalent_and_need_multi_label(form):
    path = write_label_file(*LABEL_FILES[form])
    assert read_labels(path) == read_labels("data") == EXPECTED_LABELS
    with pytest.raises(InputError, match="--data.multi_label true"):
        ImageData(path)


def test_names_with_spaces_are_not_split_beside_another_separator():
    path = write_label_file(
        "a.csv", "path,labels", lambda path, names: f"{path},{'|'.join(f'a {name}' for name in names)}"
    )
    assert ImageData(path, multi_label=True).classes == ["a blue", "a green", "a red"]


@pytest.mark.parametrize(
    ("name", "header", "template", "classes"),
    [
        ("a.jsonl", "", '{"file_name": "%s", "labels": ["%s"]}', VEHICLES),
        ("a.jsonl", "", '{"file_name": "%s", "labels": ["%s"]}', ["a, b", "a; c", "a|d"]),
        ("a.csv", "path,labels", "%s,\"['%s']\"", VEHICLES),
        ("a.csv", "path,labels", '%s,"%s"', VEHICLES),
        ("a.csv", "path,labels", '%s,"%s"', ["goldfish, Carassius", "tench, Tinca"]),
    ],
)
def test_list_elements_and_quoted_fields_are_not_split(name, header, template, classes):
    path = write_cycling_values(name, header, template, classes)
    assert ImageData(path, multi_label=True).classes == classes


def test_tags_that_never_occur_alone_need_multi_label():
    values = [
        f"{sky} {land}{road}"
        for sky in ("fog", "sun")
        for land in ("field", "lake")
        for road in ("", " road")
    ]
    path = write_cycling_values("a.csv", "path,label", "%s,%s", values)
    with pytest.raises(InputError, match="--data.multi_label true"):
        ImageData(path)
    assert ImageData(path, multi_label=True).classes == ["field", "fog", "lake", "road", "sun"]


def test_label_separator_overrides_detection():
    path = write_cycling_values("a.csv", "path,labels", '%s,"%s"', VEHICLES)
    assert "--data.label_separator ' '" in ImageData(path, multi_label=True).index.warnings[0]
    assert ImageData(path, multi_label=True, label_separator=" ").classes == [
        "black",
        "blue",
        "bus",
        "car",
        "red",
    ]
    path = write_cycling_values("a.csv", "path,labels", "%s,%s", ["a", "a|b"])
    multi_label, combined = apply_suggestions(path, "several labels")
    assert multi_label.classes == ["a", "b"]
    assert combined.classes == ["a", "a|b"]


def test_class_names_with_shared_words_are_single_labels():
    assert ImageData(write_cycling_values("a.csv", "path,label", "%s,%s", VEHICLES)).classes == VEHICLES


def test_indicator_columns_may_have_any_name_and_others_are_reported():
    def format_row(path, names):
        red, green, blue = (name in names for name in COLORS)
        return f"{path},{red:d},{green:d},{blue:d},{'NY'[red]},{green:d},{'x' * blue}"

    path = write_label_file("a.csv", "path,photo,target,person,wet,group,dirty", format_row)
    index = ImageData(path, multi_label=True).index
    assert index.classes == ["group", "person", "photo", "target", "wet"]
    assert index.groups is None
    assert index.warnings[0].endswith("these are not: dirty")


@pytest.mark.parametrize("value", ["-1", "", "NaN", "#N/A"])
def test_uncertain_indicator_is_rejected_with_its_line(value):
    path = write_label_file(
        "a.csv", "path,a,b,c", lambda path, names: f"{path},1,0,{'1' if names else value}"
    )
    with pytest.raises(InputError, match=f"line 2 has c '{value}', not 0 or 1"):
        read_labels(path)


@pytest.mark.parametrize("form", ["names", "indices", "vectors", "text"])
def test_parquet_label_forms_are_equivalent(form):
    rows = [names for _, names in SAMPLES]
    labels = {
        "names": rows,
        "indices": [list(map(COLORS.index, names)) for names in rows],
        "vectors": [[int(color in names) for color in COLORS] for names in rows],
        "text": ["|".join(names) for names in rows],
    }[form]
    table = pa.table({"image": [encode_image(image) for image, _ in SAMPLES], "labels": labels})
    if form in ("indices", "vectors"):
        features = {"labels": {"feature": {"names": COLORS, "_type": "ClassLabel"}, "_type": "List"}}
        table = table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})
    pq.write_table(table, "data.parquet")
    assert ["|".join(sorted(label.split("|"))) for label in read_labels("data.parquet")] == EXPECTED_LABELS
    with pytest.raises(InputError, match="--data.multi_label true"):
        ImageData("data.parquet")


def test_dataset_and_custom_reader_accept_lists_and_vectors():
    assert read_labels(SAMPLES) == read_labels(".", reader=lambda _: SAMPLES) == EXPECTED_LABELS

    class VectorDataset(list):
        classes = sorted(COLORS)

    vectors = VectorDataset(
        (image, torch.tensor([float(name in names) for name in VectorDataset.classes]))
        for image, names in SAMPLES
    )
    assert read_labels(vectors) == EXPECTED_LABELS
    with pytest.raises(InputError, match="--data.multi_label true"):
        ImageData(".", reader=lambda _: SAMPLES)


def test_file_in_several_class_directories_has_all_their_labels():
    for index, (image, names) in enumerate(SAMPLES[:4]):
        for name in names:
            write_image(Path("data", name, f"{index}.png"), image)
    assert read_labels("data") == ["green", "green|red", "red", "green|red"]


@given(st.integers(0, 1000))
def test_rare_labels_are_in_every_generated_split(seed):
    rng = np.random.default_rng(seed)
    labels = rng.random((120, 8)) < [0.6, 0.3, 0.3, 0, 0, 0, 0, 0]
    for class_index, rows in zip((3, 4, 5, 6), rng.permutation(120)[:16].reshape(4, 4), strict=True):
        labels[rows, class_index] = True
        labels[rows[:2], 7] = True  # this label occurs only beside a rarer one
    inputs = SplitInputs(
        compute_strata(labels), rng.integers(2**62, size=120), np.arange(120), np.zeros(120, int), labels
    )
    splits = inputs.assign_splits({"val": 0.1, "test": 0.1}, 0)
    for split in ("train", "val", "test"):
        assert labels[splits == split].any(axis=0).all()
    assert 8 <= (splits == "val").sum() <= 16
