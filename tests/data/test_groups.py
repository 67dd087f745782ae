from pathlib import Path

import pytest

from lit_vision import ImageData
from lit_vision.support.errors import InputError
from tests.samples import generate_image, write_image

IMAGE_COUNT = 60
GROUP_SIZE = 3


def write_dataset(template, header=None, row=None, root="data", seed=0):
    """Write 20 groups of 3 images. Templates take `i` (index), `group`, `view`, `label` and `split`."""
    rows = [header]
    for index in range(IMAGE_COUNT):
        group = index // GROUP_SIZE
        fields = {
            "i": index,
            "group": group,
            "view": index % GROUP_SIZE,
            "label": "ab"[group % 2],
            "split": "test" if group >= 16 else "train",
        }
        path = template.format(**fields)
        write_image(Path(root, path), generate_image(group % 2, [seed, index]))
        rows.append(row and f"{path},{row.format(**fields)}")
    if header:
        Path(root, "labels.csv").write_text("\n".join(rows))


def count_divided_groups(data):
    """Count the groups in more than one split, from the file names."""
    groups = [
        {int(Path(data.index.get_name(row)).stem) // GROUP_SIZE for row in rows.tolist()}
        for rows in data.splits.values()
    ]
    return sum(map(len, groups)) - len(set.union(*groups))


@pytest.mark.parametrize(
    "column",
    [
        "patient_id",
        "Subject",
        "LesionID",
        "slide",
        "video_name",
        "anon_patient_id",
        "StudyInstanceUID",
        "case_id",
    ],
)
def test_entity_column_groups_images_by_default(column):
    write_dataset("{i}.png", f"path,label,{column},split", "{label},p{group},{split}")
    data = ImageData("data")
    assert count_divided_groups(data) == 0
    assert data.index.layout_summary["groups"] == f"column {column} of labels.csv"
    assert ImageData("data", group_by="none").index.groups is None


def test_coarsest_entity_column_takes_precedence_and_placeholders_are_ungrouped():
    write_dataset("{i}.png", "path,diagnosis,lesion_id,patient_id", "{label},l{i},p{group}")
    Path("data/labels.csv").write_text(Path("data/labels.csv").read_text().replace(",p0", ",unknown"))
    index = ImageData("data").index
    assert index.classes == ["a", "b"]
    assert set(index.groups) == {"", *(f"p{group}" for group in range(1, 20))}


@pytest.mark.parametrize(
    ("header", "row"), [("path,person", "{label}"), ("path,label,subject", "{label},x{label}")]
)
def test_entity_column_that_is_the_label_does_not_group(header, row):
    write_dataset("{i}.png", header, row)
    index = ImageData("data").index
    assert index.classes == ["a", "b"]
    assert index.groups is None


def test_entity_column_groups_class_directories():
    write_dataset("{label}/{i}.png", "path,patient", "p{group}")
    data = ImageData("data")
    assert data.classes == ["a", "b"]
    assert count_divided_groups(data) == 0


def test_inferred_group_across_source_splits_is_a_warning():
    write_dataset("{i}.png", "path,label,patient,split", "{label},p{group},{split}")
    Path("data/labels.csv").write_text(Path("data/labels.csv").read_text().replace(",p19,", ",p0,"))
    assert "'p0' is in both train and test" in ImageData("data").index.warnings[0]
    with pytest.raises(InputError, match="'p0' is in both train and test"):
        ImageData("data", group_column="patient")


@pytest.mark.parametrize(
    "template",
    [
        "{label}/clip{group}/{i}.png",
        "{split}/{label}/clip{group}/{i}.png",
        "{label}/{split}/clip{group}/{i}.png",
        "{label}/frames/clip{group}/take{i}/{i}.png",
    ],
)
def test_subdirectories_of_classes_group_images_by_default(template):
    write_dataset(template)
    data = ImageData("data")
    assert len(set(data.index.groups)) == 20
    assert count_divided_groups(data) == 0
    assert data.index.layout_summary["groups"].endswith("clip0")
    assert ImageData("data", group_by="none").index.groups is None
    assert ImageData("data", layout="plain").index.groups is None


def test_subdirectories_of_classes_group_images_of_label_file():
    write_dataset("{label}/clip{group}/{i}.png", "path,label", "{label}")
    assert len(set(ImageData("data/labels.csv").index.groups)) == 20


def test_directories_outside_classes_group_images_only_on_request():
    write_dataset("images/batch{group}/{i}.png", "path,label", "{label}")
    index = ImageData("data").index
    assert index.groups is None
    assert "--data.group_by directory" in index.warnings[-1]
    for source in ("data", "data/labels.csv"):
        assert count_divided_groups(ImageData(source, group_by="directory")) == 0


def test_subdirectories_in_only_one_class_are_a_warning():
    write_dataset("{label}/{i}.png")
    for name in ("x", "y"):
        write_image(Path("data/a", name, "99.png"), generate_image(0, ord(name)))
    index = ImageData("data").index
    assert index.groups is None
    assert "--data.group_by directory" in index.warnings[0]


def test_group_by_directory_needs_subdirectories():
    write_dataset("{label}/{i}.png")
    with pytest.raises(InputError, match="not in subdirectories"):
        ImageData("data", group_by="directory")


def test_equal_subdirectory_names_in_other_dataset_are_other_groups():
    write_dataset("{label}/clip{group}/{i}.png")
    write_dataset("{label}/clip{group}/{i}.png", root="other", seed=1)
    assert set(ImageData("data").index.groups).isdisjoint(ImageData("other").index.groups)


@pytest.mark.parametrize("source", ["data", "data/labels.csv"])
def test_patient_directories_outside_classes_group_images(source):
    write_dataset("images/Patient_{group}/{i}.png", "path,label", "{label}")
    data = ImageData(source)
    assert len(set(data.index.groups)) == 20
    assert count_divided_groups(data) == 0


def test_patient_directories_group_images_at_any_level():
    write_dataset("{label}/zoom{view}/patient{group}/{i}.png")
    data = ImageData("data")
    assert len(set(data.index.groups)) == 20
    assert count_divided_groups(data) == 0


def test_ambiguous_directory_level_is_rejected():
    write_dataset("{label}/zoom{view}/P{group}/{i}.png")
    with pytest.raises(InputError, match=r"(?s)such as zoom0, or .* such as P0.*--data\.group_by directory"):
        ImageData("data")
    assert len(set(ImageData("data", group_by="directory").index.groups)) == GROUP_SIZE


def test_recurring_subdirectories_of_groups_are_not_ambiguous():
    write_dataset("{label}/P{group}/study{view}/{i}.png")
    assert count_divided_groups(ImageData("data")) == 0


def test_spellings_of_numeric_id_are_one_group():
    write_dataset("{i}.png", "path,label,patient_id", "{label},{group}")
    lines = Path("data/labels.csv").read_text().splitlines()
    lines[1::2] = [f"{line}.0" for line in lines[1::2]]
    Path("data/labels.csv").write_text("\n".join(lines))
    assert count_divided_groups(ImageData("data")) == 0


def test_merged_cells_in_entity_column_are_rejected():
    write_dataset("{i}.png", "path,label,patient_id", "{label},p{group}")
    header, *rows = Path("data/labels.csv").read_text().splitlines()
    rows = [row.rpartition("p")[0] if index % GROUP_SIZE else row for index, row in enumerate(rows)]
    Path("data/labels.csv").write_text("\n".join([header, *rows]))
    with pytest.raises(InputError, match=r"(?s)empty in 40 of 60 rows.*--data\.group_by none"):
        ImageData("data")


def test_metadata_file_adds_groups_to_label_file():
    write_dataset("{i}.png", "path,patient_id", "p{group}")
    Path("data/labels.csv").rename("data/metadata.csv")
    write_dataset("{i}.png", "path,label", "{label}")
    data = ImageData("data")
    assert data.classes == ["a", "b"]
    assert data.index.layout_summary["groups"] == "column patient_id of metadata.csv"
    assert count_divided_groups(data) == 0


def test_only_other_column_of_label_file_is_not_ignored_for_its_name():
    write_dataset("{label}/{i}.png", "path,camera", "c{view}")
    with pytest.raises(InputError, match=r"--data\.label_column camera"):
        ImageData("data")


def test_split_column_with_unknown_split_names_is_rejected():
    write_dataset("{i}.png", "path,label,Usage", "{label},{split}")
    Path("data/labels.csv").write_text(Path("data/labels.csv").read_text().replace("test", "PublicTest"))
    with pytest.raises(InputError, match="has split 'PublicTest'"):
        ImageData("data")
