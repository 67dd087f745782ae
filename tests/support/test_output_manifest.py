"""An output file is replaced only if the manifest records its hash."""

import io
import os
import shutil
from pathlib import Path

import pytest

from lit_vision.support import output_manifest
from lit_vision.support.errors import InputError
from lit_vision.support.output_manifest import MANIFEST_NAME
from lit_vision.support.outputs import OutputWriter

OUTPUT_PATH = Path("out/predictions.csv")


def write_output(text, path=OUTPUT_PATH, command="predict", **options):
    """Write `text` with a new writer, as a separate command invocation would."""
    OutputWriter(command, **options).write_text(path, text)


def test_edit_that_preserves_size_and_mtime_requires_overwrite():
    write_output('"a.png","cat"')
    file_stat = OUTPUT_PATH.stat()
    OUTPUT_PATH.write_text('"a.png","dog"')
    os.utime(OUTPUT_PATH, ns=(file_stat.st_atime_ns, file_stat.st_mtime_ns))
    with pytest.raises(InputError, match="--overwrite true"):
        write_output("second")
    assert OUTPUT_PATH.read_text() == '"a.png","dog"'
    write_output("second", overwrite=True)
    write_output("third")
    assert OUTPUT_PATH.read_text() == "third"


def test_output_of_another_command_requires_overwrite():
    write_output("first", command="crossval")
    with pytest.raises(InputError, match="--overwrite true"):
        write_output("second")


def test_empty_file_is_replaced():
    Path("reserved.csv").touch()
    write_output("first", Path("reserved.csv"))
    assert Path("reserved.csv").read_text() == "first"


@pytest.mark.parametrize("relocate", [shutil.copytree, shutil.move])
def test_manifest_is_valid_in_copied_or_moved_directory(relocate):
    write_output("first")
    relocate("out", "elsewhere")
    write_output("second", Path("elsewhere/predictions.csv"))
    assert Path("elsewhere/predictions.csv").read_text() == "second"


@pytest.mark.parametrize("overwrite", [False, True])
def test_data_source_is_never_replaced(overwrite):
    write_output("first")
    Path("link.csv").symlink_to(OUTPUT_PATH)
    with pytest.raises(InputError, match="was trained on"):
        write_output("second", overwrite=overwrite, data_sources=["shapes", "link.csv"])
    assert OUTPUT_PATH.read_text() == "first"


@pytest.mark.parametrize("overwrite", [False, True])
def test_edit_during_write_keeps_both_files(overwrite):
    write_output("first")
    with (
        pytest.raises(InputError, match="changed while this command was running") as error,
        OutputWriter("predict", overwrite).open_file(OUTPUT_PATH) as file,
    ):
        file.write(b"second")
        OUTPUT_PATH.write_text("edited")
    (fallback_path,) = Path("out").glob("new_*_predictions.csv")
    assert str(fallback_path) in str(error.value)
    assert fallback_path.read_text() == "second"
    assert OUTPUT_PATH.read_text() == "edited"


def test_edit_during_staging_leaves_directory_unchanged():
    write_output("first", Path("out/a.txt"))
    with (
        pytest.raises(InputError, match="b.txt"),
        OutputWriter("predict").stage_directory(Path("out")) as stage,
    ):
        (stage / "a.txt").write_text("second")
        (stage / "b.txt").write_text("second")
        Path("out/b.txt").write_text("edited")
    assert [path.read_text() for path in sorted(Path("out").glob("*.txt"))] == ["first", "edited"]


def test_concurrent_writers_both_succeed_and_leave_replaceable_file():
    write_output("first")
    with OutputWriter("predict").open_file(OUTPUT_PATH) as file:
        file.write(b"slow")
        write_output("fast")
    assert OUTPUT_PATH.read_text() == "slow"
    write_output("last")


@pytest.mark.parametrize("is_renamed", [False, True])
def test_crash_before_or_after_rename_leaves_replaceable_file(monkeypatch, is_renamed):
    write_output("first")
    replace_file = os.replace

    def crash(source, target):
        if is_renamed:
            replace_file(source, target)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "replace", crash)
        write_output("second")
    assert OUTPUT_PATH.read_text() == ("second" if is_renamed else "first")
    write_output("third")


def test_truncated_entry_does_not_affect_other_entries():
    write_output("first")
    with Path("out", MANIFEST_NAME).open("ab") as file:
        file.write(b"\n3f\xff\x00")
    write_output("second")
    write_output("third")
    assert OUTPUT_PATH.read_text() == "third"


def test_unwritable_manifest_warns_once_and_its_link_target_is_unchanged(capsys):
    Path("notes.txt").write_text("notes")
    Path(MANIFEST_NAME).symlink_to("notes.txt")
    writer = OutputWriter("explain")
    for name in ("a.png", "b.png"):
        writer.write_text(Path(name), "map")
    assert capsys.readouterr().out.count("--overwrite true") == 1
    assert Path("notes.txt").read_text() == "notes"
    assert Path("b.png").read_text() == "map"


def test_manifest_is_read_once_for_many_outputs(monkeypatch):
    paths = [Path(f"out/{index}.png") for index in range(100)]
    read_sizes = []

    class CountingReader(io.BufferedReader):
        def read(self):
            content = super().read()
            read_sizes.append(len(content))
            return content

    def open_counting(path, mode, opener):
        if mode == "rb":
            return CountingReader(io.FileIO(path, opener=opener))
        return open(path, mode, opener=opener)

    monkeypatch.setattr(output_manifest, "open", open_counting, raising=False)
    for text in ("first", "second"):
        writer = OutputWriter("explain")
        for path in paths:
            writer.write_text(path, text)
    # Each lookup also rereads the last line. Rereading the whole manifest would give a ratio above 100.
    assert 0 < sum(read_sizes) < 10 * Path("out", MANIFEST_NAME).stat().st_size
    assert len(list(Path("out").iterdir())) == len(paths) + 1
