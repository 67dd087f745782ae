import json
import shutil
from pathlib import Path

from PIL import Image

from tests.samples import generate_photo, generate_washer_image, write_image


def read_findings():
    return json.loads(Path("audit.json").read_bytes())


def get_file_names(groups):
    return sorted(sorted(Path(sample["path"]).name for sample in group) for group in groups)


def test_audit_finds_exactly_the_injected_defects(cli):
    for split, count in [("train", 40), ("val", 5), ("test", 6)]:
        for label, name in enumerate(["cat", "dog"]):
            for index in range(count):
                write_image(Path(f"data/{split}/{name}/{index}.png"), generate_photo(label, [count, index]))
    shutil.copy("data/train/cat/0.png", "data/train/cat/copy.png")
    shutil.copy("data/train/cat/1.png", "data/train/dog/was_cat.png")
    Image.open("data/train/dog/2.png").resize((80, 60)).save("data/test/dog/small.jpg", quality=70)
    exif = Image.Exif()
    exif[0x0112] = 6
    large_image = Image.open("data/train/dog/3.png").resize((1600, 1200))
    large_image.transpose(Image.Transpose.ROTATE_90).save("data/train/dog/large.jpg", exif=exif)
    Path("data/val/cat/corrupt.jpg").write_bytes(b"x")
    original_contents = {path: path.read_bytes() for path in Path("data").rglob("*.*")}

    for _ in range(2):  # the second run uses the cached scan
        output = cli("audit", "--source", "data", "--output", "audit.json").out
    findings = read_findings()
    assert get_file_names(findings["exact_duplicates"]) == [["0.png", "copy.png"], ["1.png", "was_cat.png"]]
    assert get_file_names(findings["near_duplicates"]) == [["2.png", "small.jpg"], ["3.png", "large.jpg"]]
    assert get_file_names(findings["leaks"]) == [["2.png", "small.jpg"]]
    assert get_file_names(findings["label_conflicts"]) == [["1.png", "was_cat.png"]]
    assert get_file_names([findings["unreadable"]]) == [["corrupt.jpg"]]
    assert findings["classes"]["dog"] == {"train": 42, "val": 5, "test": 7}
    assert findings["sizes"] == {"smallest": [80, 60], "median": [160, 120], "largest": [1600, 1200]}
    assert findings["labels_from"] == findings["splits_from"] == "the directory names in data"
    assert findings["groups_from"] is None
    assert "1 group of duplicates in more than one split" in output
    assert original_contents == {path: path.read_bytes() for path in Path("data").rglob("*.*")}


def test_similar_parts_are_neither_duplicates_nor_conflicts(cli):
    for index in range(60):
        write_image(Path("data", "ab"[index % 2], f"{index}.png"), generate_washer_image(index))
    generate_washer_image(7).save("data/b/again.tif")
    cli("audit", "--source", "data")
    findings = read_findings()
    assert get_file_names(findings["near_duplicates"]) == [["7.png", "again.tif"]]
    assert findings["label_conflicts"] == findings["leaks"] == []
    assert 6 <= findings["splits"]["val"] <= 8


def test_audit_reports_the_error_that_fit_would_raise(cli):
    for index, path in enumerate(["train/good", "train/worn", "test/good", "test/cracked"] * 3):
        write_image(Path("data", path, f"{index}.png"), generate_photo(index, index))
    assert "fit would stop: class cracked is in test but not in train" in cli("audit", "--source", "data").out
    assert "class cracked" in read_findings()["warnings"][-1]
