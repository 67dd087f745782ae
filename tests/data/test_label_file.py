from pathlib import Path

import pytest

from lit_vision import ImageData
from lit_vision.support.errors import InputError
from tests.data.suggestions import apply_suggestions
from tests.samples import generate_image, write_image

CLEAN = "path,label,split\nphotos/001.png,café,train\nphotos/002.png,dog,train\nphotos/003.png,dog,val\n"
EXPECTED_ROWS = [("001.png", "café", "train"), ("002.png", "dog", "train"), ("003.png", "dog", "val")]


@pytest.fixture(autouse=True)
def write_photos(tmp_path):
    for number in range(1, 41):
        write_image(tmp_path / "photos" / f"{number:03}.png", generate_image(0, number))


def load_csv(text, encoding="utf-8", **settings):
    Path("labels.csv").write_bytes(text.encode(encoding))
    return ImageData("labels.csv", **settings)


def list_rows(index):
    return [
        (Path(index.get_name(row)).name, index.get_label(row), index.splits[row]) for row in range(len(index))
    ]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "sep=;\n" + CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        "My photos,,\n\n" + CLEAN + ",,\n\n",
        CLEAN.replace(",", " , ").replace("\n", ",,\n"),
        CLEAN.replace("path,label,split", '"File Name",Class,SET').replace(",val", ",Validation"),
        CLEAN.replace("/", "\\").replace("café", "cafe\u0301"),
        CLEAN.replace("photos/", ""),
        "id,breed,split\n3,dog,val\n1,café,train\n002,dog,train\n",
        ",id,path,label,split\n0,9,001.png,café,train\n1,8,002.png,dog,train\n2,7,./003.png,dog,val\n",
        CLEAN + CLEAN,
        CLEAN.partition("\n")[2],
        "# exported, unchecked\n" + CLEAN.partition("\n")[2] + "# photos/004.png,dog,val\n",
        "# " + CLEAN,
        CLEAN.replace("photos/", "/srv/upload/7/photos/"),
        CLEAN.replace("photos/", "https://example.org/media/"),
        CLEAN.replace("split", "is_valid").replace("train", "False").replace(",val", ",True"),
        CLEAN.replace("split", "Usage"),
        CLEAN.replace("café", "['café']").replace("dog", "['dog']"),
        "image,café,dog,bird,split\n001,1.0,0.0,0.0,train\n002,0.0,1.0,0.0,train\n003,0.0,1.0,0.0,val\n",
        CLEAN.replace("split", "split,note").replace("café,train", 'café,train,"two\nlines, at most"'),
    ],
)
def test_spelling_variants_give_same_rows(text):
    assert list_rows(load_csv(text).index) == EXPECTED_ROWS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN + "photos/004.png,,train\n", "line 5 has no label"),
        (CLEAN + "photos/004.png,dog,\n", "line 5 has split ''"),
        (CLEAN + "photos/004.png,dog,small,train\n", "line 5 has more fields"),
        (CLEAN + "photos/004.png,Dog,train\n", "'Dog' and 'dog'"),
        (CLEAN.replace("dog", "a\xa0dog", 1).replace(",dog", ",a dog"), "spell each class in one way"),
        (CLEAN + "photos/004.png,dog\0,train\n", "spell each class in one way"),
        (CLEAN + "photos/004.png,#N/A,train\n", "line 5 has the label '#N/A'"),
        (CLEAN + "photos/004.png,NaN,train\n", "line 5 has the label 'NaN'"),
        (CLEAN + "001.png,dog,train\n", "line 5 lists .*001.png again"),
        (CLEAN + "photos/999.png,dog,train\n", "999.png: No such file"),
        (
            "Scan,Finding\n001.png,dog\n",
            "(?s)columns Scan, Finding names the image.*--data.image_column Scan",
        ),
        (CLEAN + "photos/004.png,dog|café,train\n", "line 5 has several labels"),
        (CLEAN + "photos/004.png,dog café,train\n", "line 5 has several labels"),
        ("id,cat,dog\n1,1,0\n2,1,1\n", "line 3 has several labels"),
        ("id,cat,dog\n" + "".join(f"{n},1,0\n" for n in range(1, 9)) + "9,n/a,1\n", "line 10 has cat 'n/a'"),
        (CLEAN.replace("split", "usage") + "004.png,dog,tset\n", "line 5 has split 'tset'"),
        ("id,cat,dog\n1,1,0\n2,0,0\n", "line 3 has no label"),
        ('id,label,note\n1,a,\n2,b,"dark\n3,a,\n', "line 3 opens a quote"),
        ('id,label,note\n1,a,"dark\n2,b,\n3,a,9"\n4,b,\n', "line 2 opens a quote"),
        ("path,label\n", "no rows"),
        ("path,breed,age\n001.png,pug,3\n", "--data.label_column"),
        ("id,label,split,group\n1,a,train,p1\n2,a,val,p1\n", "group 'p1' is in both train and val"),
        (
            "id,label\n" + "".join(f"{n},{n * 1.37:.2f}\n" for n in range(1, 41)),
            "look like regression targets",
        ),
    ],
)
def test_ambiguous_file_is_rejected_with_location(text, message):
    with pytest.raises(InputError, match=message):
        load_csv(text)


def test_few_floating_point_labels_are_classes():
    text = "id,label\n" + "".join(f"{number},{number % 4 / 2}\n" for number in range(1, 41))
    assert load_csv(text).classes == ["0.0", "0.5", "1.0", "1.5"]


@pytest.mark.parametrize("header", ["", "label,path\n"])
def test_label_may_start_with_hash_sign(header):
    text = header + "".join(
        f"{('#1', '#2', 'reject')[number % 3]},{number:03}.png\n" for number in range(1, 13)
    )
    index = load_csv(text).index
    assert index.classes == ["#1", "#2", "reject"]
    assert len(index) == 12


def test_one_hot_and_single_element_lists_are_single_labels():
    rows = [f"{n},['{'xyz'[n % 3]}'],\"{[int(n % 3 == k) for k in range(3)]}\"" for n in range(1, 13)]
    Path("labels.csv").write_text("\n".join(["id,labels,target", *rows]))
    names, vectors = apply_suggestions("labels.csv", "labels, target")
    assert names.classes == ["x", "y", "z"]
    assert vectors.classes == ["0", "1", "2"]
    assert names.labels.tolist() == vectors.labels.tolist() == [1, 2, 0] * 4


def test_missing_value_marker_may_be_declared_a_class():
    Path("labels.csv").write_text("id,label\n1,EU\n2,NA\n3,EU\n4,NA\n")
    (index,) = apply_suggestions("labels.csv", "line 3 has the label 'NA'")
    assert index.classes == ["EU", "NA"]


@pytest.mark.parametrize("text", ["", "path,label\n", "path\n001.png\n002.png\n"])
def test_label_file_without_labels_does_not_make_image_directory_a_class(text):
    Path("labels.csv").write_text(text)
    with pytest.raises(InputError, match="No labels for them are in labels.csv"):
        ImageData(".")


def test_non_utf8_encoding_is_rejected():
    with pytest.raises(InputError, match="CSV UTF-8"):
        load_csv(CLEAN, "cp1252")


@pytest.mark.parametrize("name", ["labels.csv", "train.txt", "truth.csv"])
def test_utf16_label_file_in_directory_is_rejected(name):
    Path(name).write_text(CLEAN, "utf-16")
    with pytest.raises(InputError, match=f"{name} is not UTF-8"):
        ImageData(".")


def test_id_that_matches_two_files_is_rejected_unless_split_or_exclude_decides(tmp_path):
    for split in ("train", "test"):
        write_image(tmp_path / split / "x.png", generate_image(0, len(split)))
    assert load_csv("id,label,split\nx,a,test\n").index.get_name(0).endswith("test/x.png")
    with pytest.raises(InputError, match="line 2 could mean"):
        load_csv("id,label\nx,a\n")
    assert load_csv("id,label\nx,a\n", exclude=["test"]).index.get_name(0).endswith("train/x.png")


def test_exclude_drops_rows():
    index = load_csv(CLEAN, exclude=["**/003.png"]).index
    assert list_rows(index) == EXPECTED_ROWS[:2]
    assert "matches 1 file" in index.warnings[0]


def test_split_column_chooses_or_disables_the_column():
    text = "id,label,set,fold0\n1,café,x,train\n2,dog,y,train\n3,dog,x,val\n4,café,x,val\n"
    assert list_rows(load_csv(text, split_column="fold0").index)[:3] == EXPECTED_ROWS
    (index,) = apply_suggestions("labels.csv", "line 2 has split 'x'")
    assert set(index.splits) == {""}


@pytest.mark.parametrize("source", [".", "labels.csv"])
@pytest.mark.parametrize("target", ["0123abcd", "0123abcd.csv"])
def test_label_file_behind_symbolic_link_keeps_its_name_and_directory(source, target):
    Path(".blobs").mkdir()
    Path(".blobs", target).write_text(CLEAN)
    Path("labels.csv").symlink_to(f".blobs/{target}")
    assert list_rows(ImageData(source).index) == EXPECTED_ROWS


def test_link_to_label_file_beside_its_images_suggests_the_target():
    Path("labels.csv").write_text(CLEAN)
    Path("links").mkdir()
    Path("links/latest.csv").symlink_to("../labels.csv")
    (index,) = apply_suggestions("links/latest.csv", "none of the images")
    assert list_rows(index) == EXPECTED_ROWS


def test_group_stays_in_one_generated_split():
    text = "id,diagnosis,owner\n" + "".join(f"{row + 1},{row % 2},p{row // 4}\n" for row in range(40))
    data = load_csv(text, group_column="Owner")
    split_groups = [set(data.index.groups[indices]) for indices in data.splits.values()]
    assert list(map(len, split_groups)) == [8, 1, 1]
    assert len(set.union(*split_groups)) == 10
