"""Detects the layout of a directory of image files, or of a label file that is given as the source."""

import glob
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from lit_vision.data.detection.column_names import LABEL_COLUMNS, is_same_partition
from lit_vision.data.detection.columns import ColumnDetector
from lit_vision.data.detection.directories import (
    DirectoryDetector,
    DirectoryRole,
    ReservedNameError,
    detect_splits_from_paths,
)
from lit_vision.data.detection.groups import add_directory_groups
from lit_vision.data.detection.label_checks import require_valid_labels
from lit_vision.data.detection.label_files import LabelFileSelector
from lit_vision.data.detection.label_format import require_categorical_labels
from lit_vision.data.detection.masks import find_masks
from lit_vision.data.detection.placeholders import describe_constant_test_labels, skip_unlabeled_test_rows
from lit_vision.data.detection.unused_files import IGNORE_ALL_FIX, UnusedFileChecker, build_ignore_fix
from lit_vision.data.index import UNSPLIT, Origins, ReaderOptions, match_class_names
from lit_vision.data.multilabel import Labels
from lit_vision.data.readers.errors import DISABLED, Fix, LayoutError
from lit_vision.data.readers.file_index import FileIndex, get_directory
from lit_vision.data.readers.image_files import (
    assign_labels,
    assign_source_splits,
    build_label_file_fixes,
    merge_label_files,
    read_image_files,
)
from lit_vision.data.readers.label_file import LabelFileReader
from lit_vision.data.readers.layout import ImageFileLayout, LabelFileSpec
from lit_vision.data.readers.names import find_split_in_name, to_snake_case
from lit_vision.data.readers.table import TABLE_SUFFIXES
from lit_vision.support.errors import InputError, format_list, pluralize, require

MAX_IMAGES_FOR_SUGGESTIONS = 20_000  # each flag in a warning is tried first, which repeats the detection
NO_LABELS_HINT = (
    "have no labels; put them in one directory for each class, add a labels CSV file, or take the labels "
    r"from their names with data.label_pattern, as '^([a-z]+)\.' does for cat.12.jpg"
)


def detect_label_file_layout(path: Path, reader: LabelFileReader, options: ReaderOptions) -> ImageFileLayout:
    """Describe a source that is a label file. No other file is read, and no directory is a class."""
    require(
        not (options.label_pattern or options.label_files),
        "data.label_pattern and data.label_files need a directory as data.source",
    )
    files = reader.files
    spec, warnings = ColumnDetector(reader, options).detect_columns(path, is_source=True)
    require(spec.has_labels, f"{path} has no column that could be the label; give --data.label_column")
    image_paths = reader.read_image_paths(spec, ())
    if not any(map(os.path.lexists, image_paths)):
        _suggest_image_location(spec, reader)
    layout = ImageFileLayout(
        root=files.root,
        source=path,
        origins=Origins(""),
        label_files=(spec,),
        warnings=(*warnings, *files.describe_exclusions(image_paths)),
    )
    require_valid_labels(layout, reader)
    layout = skip_unlabeled_test_rows(layout, reader)
    labels = assign_labels(layout, reader)
    require(labels, f"data.exclude matches every image that {path} lists")
    if not options.plain and not spec.split_column:
        layout = replace(layout, directory_splits=detect_splits_from_paths(labels))
    splits = assign_source_splits(layout, reader, labels)
    warnings = describe_constant_test_labels(layout, reader, labels, splits)
    layout = replace(layout, warnings=(*warnings, *layout.warnings))
    layout = _add_origins(layout, files, has_unlisted_labels=False, has_unlisted_splits=not spec.split_column)
    return add_directory_groups(layout, files, labels, {}, options)


def _suggest_image_location(spec: LabelFileSpec, reader: LabelFileReader) -> None:
    """Raise if the images of a label file are beside the target of its link, or beside its directory."""
    message = f"none of the images that {spec.path} lists is in {spec.path.parent}"
    target = spec.path.resolve()
    if target != spec.path and target.suffix.lower() in TABLE_SUFFIXES:
        raise LayoutError(message, Fix("search beside the link's target", {"source": str(target)}))
    reference = reader.read_table(spec.path, spec.dialect).columns[spec.image_column][0]
    name = glob.escape(os.path.basename(reference.replace("\\", "/")))
    parent = spec.path.parent.parent
    patterns = (f"{directory}{name}{suffix}" for directory in ("", "*/", "*/*/") for suffix in ("", ".*"))
    if any(next(glob.iglob(pattern, root_dir=parent), None) for pattern in patterns):
        settings = {
            "source": str(parent),
            "label_files": glob.escape(spec.path.relative_to(parent).as_posix()),
        }
        raise LayoutError(message, Fix("search its parent directory", settings))


def detect_directory_layout(
    reader: LabelFileReader, options: ReaderOptions, suggest_flags: bool = True
) -> ImageFileLayout:
    """Describe a directory of image files. With `suggest_flags`, warnings suggest flags for unused files."""
    files = reader.files
    mask_paths = frozenset() if options.plain else find_masks(files.images)
    images = [entry for entry in files.images if entry[1] not in mask_paths] if mask_paths else files.images
    roles: dict[str, DirectoryRole] = {}
    structure_error = None  # raised only if no label file makes the directories irrelevant
    try:
        if not options.label_pattern:
            roles = DirectoryDetector(files, images, options.plain).detect_roles()
    except LayoutError as error:
        structure_error = error
    directory_classes = {directory: role.class_name for directory, role in roles.items() if role.class_name}
    has_classes = (
        len(set(directory_classes.values())) > 1
    )  # a single directory, such as images/, is not a class
    selector = LabelFileSelector(
        ColumnDetector(reader, options, directory_classes if has_classes else {}, mask_paths)
    )
    needs_label_file = not (has_classes or options.label_pattern or _implies_classes(structure_error))
    specs, warnings = _select_label_files(selector, needs_label_file)
    if mask_paths:
        examples = format_list(map(files.get_relative_path, sorted(mask_paths)), 3)
        warnings.insert(0, f"ignored {pluralize(len(mask_paths), 'mask')} of other images: {examples}")
    layout = ImageFileLayout(
        root=files.root,
        source=files.root,
        origins=Origins(""),
        warnings=tuple(warnings),
        label_files=tuple(specs),
        label_pattern=options.label_pattern,
        directory_classes=directory_classes,
        mask_paths=mask_paths,
    )

    require_valid_labels(layout, reader)
    layout = skip_unlabeled_test_rows(layout, reader)
    listed_labels = merge_label_files(layout, reader, "labels")
    if listed_labels and (options.multi_label or not has_classes):  # a directory could give only one label
        layout = replace(layout, directory_classes={})
    elif listed_labels:
        layout = _reconcile_with_directories(layout, reader, listed_labels, options)
    labels = assign_labels(layout, reader)
    _require_labeled_splits(selector, layout, labels, roles, structure_error)
    layout = _add_splits(layout, reader, labels, roles)
    splits = assign_source_splits(layout, reader, labels)

    checker = UnusedFileChecker(selector, specs, labels, splits)
    if not (options.plain or options.label_files):
        checker.require_no_contradiction()
    layout = _drop_uninformative_files(layout, reader)
    suggest_flags = suggest_flags and len(images) <= MAX_IMAGES_FOR_SUGGESTIONS
    warnings = [
        *describe_constant_test_labels(layout, reader, labels, splits),
        *layout.warnings,
        *files.describe_omissions(),
        *checker.describe_unused_files(lambda fix: suggest_flags and _is_working_fix(reader, options, fix)),
    ]
    if omitted_paths := [path for _, path in images if path not in splits]:
        examples = format_list(map(files.get_relative_path, omitted_paths), 3)
        warnings.append(
            f"ignored {pluralize(len(omitted_paths), 'image')} without a label or split: {examples}"
        )
    unused_files = (*layout.unused_files, *map(files.get_relative_path, checker.listing_paths))
    layout = replace(layout, warnings=tuple(warnings), unused_files=unused_files)
    listed_splits = merge_label_files(layout, reader, "split")
    has_unlisted_labels = any(path not in listed_labels for path in splits)
    has_unlisted_splits = any(path not in listed_splits for path in splits)
    layout = _add_origins(layout, files, has_unlisted_labels, has_unlisted_splits)
    return add_directory_groups(layout, files, labels, roles, options)


def _drop_uninformative_files(layout: ImageFileLayout, reader: LabelFileReader) -> ImageFileLayout:
    """Move the label files that give no labels, splits or groups to `unused_files`, with a warning."""
    unused_specs = [
        spec
        for spec in layout.label_files
        if not (spec.has_labels or spec.split or spec.split_column or spec.group_column)
    ]
    if not unused_specs:
        return layout
    names = tuple(reader.files.get_relative_path(spec.path) for spec in unused_specs)
    warning = f"not used, because no labels, splits or groups were found there: {format_list(names)}"
    other_columns = dict.fromkeys(
        column
        for spec in unused_specs
        for column in reader.read_table(spec.path, spec.dialect).columns
        if column != spec.image_column
    )
    if other_columns:
        columns = format_list(other_columns)
        warning += f"; data.label_column or data.group_column selects one of the columns {columns}"
    return replace(
        layout,
        label_files=tuple(spec for spec in layout.label_files if spec not in unused_specs),
        unused_files=names,
        warnings=(*layout.warnings, warning),
    )


def _is_working_fix(reader: LabelFileReader, options: ReaderOptions, fix: Fix) -> bool:
    """Return whether the `label_files` of `fix` give a valid dataset that uses the last of them."""
    try:
        layout = detect_directory_layout(reader, replace(options, **fix.settings), suggest_flags=False)
        samples = read_image_files(layout, reader)
        require_categorical_labels(samples.labels, samples.origins.labels)
    except InputError:
        return False
    patterns = fix.settings["label_files"]
    last_pattern = patterns if isinstance(patterns, str) else patterns[-1]
    if last_pattern not in {reader.files.to_glob(spec.path) for spec in layout.label_files}:
        return False
    group_splits = {pair for pair in zip(samples.groups, samples.splits, strict=False) if pair[0]}
    if not layout.is_group_inferred and len(dict(group_splits)) < len(group_splits):
        return False
    label_splits = set(zip(samples.labels, samples.splits, strict=True))
    classes = {name for names, _ in label_splits for name in names}
    train_classes = {name for names, split in label_splits if split in ("train", UNSPLIT) for name in names}
    return len(classes) > 1 and classes == train_classes


def _implies_classes(structure_error: LayoutError | None) -> bool:
    if isinstance(structure_error, ReservedNameError):
        return structure_error.other_class_count > 1
    return structure_error is not None


def _select_label_files(
    selector: LabelFileSelector, needs_label_file: bool
) -> tuple[list[LabelFileSpec], list[str]]:
    """Return the label files to read, and any warnings about them."""
    options = selector.options
    files = selector.files
    specs: list[LabelFileSpec] = []
    warnings: list[str] = []

    def add_files(paths: Sequence[Path], needs_labels: bool = False) -> None:
        for path in paths:
            try:
                if options.label_files or selector.lists_images(path):
                    spec, file_warnings = selector.detector.detect_columns(path)
                    if needs_labels and not spec.has_labels:
                        continue
                    selector.detector.reader.read_rows(spec, selector.detector.mask_paths)
                    split = UNSPLIT if spec.split_column else find_split_in_name(path.stem)
                    specs.append(replace(spec, split=split))
                    warnings.extend(file_warnings)
            except InputError as error:
                if options.label_files:
                    raise
                fixes = error.fixes if isinstance(error, LayoutError) else ()
                raise LayoutError(
                    str(error), *fixes, build_ignore_fix(files, [path]), IGNORE_ALL_FIX
                ) from error

    columns = [options.image_column, options.label_column, options.split_column, options.group_column]
    if options.label_files:
        add_files(selector.select_explicit_files())
    elif not options.plain or any(columns):
        add_files(selector.find_conventional_files())
        add_files(selector.select_by_chosen_column([spec.path for spec in specs]))
        if needs_label_file and not any(spec.has_labels for spec in specs):
            tables = selector.find_other_tables([spec.path for spec in specs])
            add_files(tables if len(tables) == 1 else [], needs_labels=True)

    chosen_columns = {
        "label_column": options.label_pattern or any(spec.has_labels for spec in specs),
        "split_column": options.split_column == DISABLED or any(spec.split_column for spec in specs),
        "group_column": options.group_by != "auto" or any(spec.group_column for spec in specs),
    }
    for setting, is_present in chosen_columns.items():
        if (column := getattr(options, setting)) and not is_present:
            raise LayoutError(
                f"no label file in {files.root} has the column {column!r}, which data.{setting} names",
                Fix(f"unset data.{setting}", {setting: None}),
            )
    return _share_label_separator(specs), list(dict.fromkeys(warnings))[:5]


def _share_label_separator(specs: list[LabelFileSpec]) -> list[LabelFileSpec]:
    """Use one file's separator for the others too, since a small file may not reveal it."""
    formats = [spec.label_format for spec in specs if spec.label_format.separator]
    if len(set(formats)) != 1:
        return specs
    return [replace(spec, label_format=formats[0]) if spec.label_column else spec for spec in specs]


def _reconcile_with_directories(
    layout: ImageFileLayout,
    reader: LabelFileReader,
    listed_labels: Mapping[str, Labels],
    options: ReaderOptions,
) -> ImageFileLayout:
    """Keep the class directories for the unlisted images, if the label files use the same classes."""
    files = reader.files
    directory_labels = assign_labels(replace(layout, label_files=()), reader)
    shared_paths = [path for path in listed_labels if path in directory_labels]
    listed_names = [listed_labels[path][0] for path in shared_paths]
    directory_names = [directory_labels[path][0] for path in shared_paths]
    is_renaming = is_same_partition(listed_names, directory_names)
    classes = sorted(set(layout.directory_classes.values()))
    aliases = match_class_names({names[0] for names in listed_labels.values()}, classes)
    if len(set(directory_names)) > 1 and is_renaming and all(map(str.isdecimal, listed_names)):
        aliases |= dict(zip(listed_names, directory_names, strict=True))  # the file numbers the classes
    label_paths = [spec.path for spec in layout.label_files if spec.has_labels]
    file_names = format_list(map(files.get_relative_path, label_paths), 3)

    if not aliases:
        is_minority = len(directory_labels) > max(2 * len(shared_paths), len(listed_labels))
        if is_minority and not options.label_files:
            raise LayoutError(
                f"{file_names} labels only {len(listed_labels):,} of {len(directory_labels):,} images in "
                f"{files.root}, with other classes than the directories",
                *build_label_file_fixes(files, label_paths),
                build_ignore_fix(files, label_paths),
            )
        if not is_renaming:
            _require_declared_label_columns(layout, reader, shared_paths, options)
        warning = f"the classes of {file_names} replace the directories {format_list(classes, 3)}"
        warnings = layout.warnings if is_renaming else (*layout.warnings, warning)
        return replace(layout, directory_classes={}, warnings=warnings)

    layout = replace(layout, class_aliases=aliases)
    names = zip(shared_paths, listed_names, directory_names, strict=True)
    if changed_paths := [path for path, listed, actual in names if aliases.get(listed, listed) != actual]:
        _require_declared_label_columns(layout, reader, changed_paths, options)
        examples = format_list(map(files.get_relative_path, changed_paths), 3)
        warning = (
            f"{file_names} overrides the directory of {pluralize(len(changed_paths), 'image')}: {examples}"
        )
        return replace(layout, warnings=(*layout.warnings, warning))
    missing_paths = sorted(listed_labels.keys() - {path for _, path in files.images})
    if shared_paths and missing_paths:
        # The file only repeats the directories, which are consistent even if only a part was downloaded.
        warning = f"{len(missing_paths):,} listed images are missing: {format_list(missing_paths, 3)}"
        return replace(layout, missing_paths=frozenset(missing_paths), warnings=(*layout.warnings, warning))
    return layout


def _require_declared_label_columns(
    layout: ImageFileLayout, reader: LabelFileReader, relabeled_paths: Sequence[str], options: ReaderOptions
) -> None:
    """Raise if a column overrides class directories, although neither its name nor a setting selects it."""
    if options.label_files or options.label_column:
        return
    files = reader.files
    specs = [
        spec
        for spec in layout.label_files
        if spec.label_column and to_snake_case(spec.label_column) not in LABEL_COLUMNS
        if not reader.read_rows(spec, layout.mask_paths).keys().isdisjoint(relabeled_paths)
    ]
    if not specs:
        return
    paths = [spec.path for spec in specs]
    description = f"column {specs[0].label_column} of {format_list(map(files.get_relative_path, paths), 3)}"
    globs = [files.to_glob(spec.path) for spec in layout.label_files]
    raise LayoutError(
        f"{description} contradicts the class directories in {files.root}, and is not named like a label "
        f"column: {format_list(map(files.get_relative_path, relabeled_paths), 3)}",
        Fix(f"use {description}", {"label_files": globs if len(globs) > 1 else globs[0]}),
        build_ignore_fix(files, paths),
    )


def _require_labeled_splits(
    selector: LabelFileSelector,
    layout: ImageFileLayout,
    labels: Mapping[str, Labels],
    roles: Mapping[str, DirectoryRole],
    structure_error: LayoutError | None,
) -> None:
    """Raise if no image has a label, or none in the training or the validation directory does."""
    files = selector.files
    labeled_splits = {roles[name].split for name in set(map(get_directory, labels)) if name in roles}
    unlabeled_directories = [
        directory for directory, role in roles.items() if role.split in {"train", "val"} - labeled_splits
    ]
    used_paths = [spec.path for spec in layout.label_files]
    # A single directory, such as images/, is a class only if no table competes to give the labels.
    is_single_class = len(set(layout.directory_classes.values())) == 1 and not selector.options.plain
    has_competing_tables = is_single_class and (
        len(selector.find_other_tables(used_paths)) > 1
        or any(path.stem.lower() == "labels" for path in selector.find_conventional_files())
    )
    if labels and not unlabeled_directories and not has_competing_tables:
        return
    fixes = build_label_file_fixes(files, selector.find_other_tables(used_paths), used_paths)
    if structure_error:
        raise LayoutError(str(structure_error), *structure_error.fixes, *fixes)
    if labels and unlabeled_directories:
        fixes.append(build_ignore_fix(files, list(map(Path, unlabeled_directories))))
    directory = unlabeled_directories[0] if unlabeled_directories else files.root
    message = f"the images in {directory} {NO_LABELS_HINT}"
    if conventional_names := list(map(files.get_relative_path, selector.find_conventional_files())):
        message += f". No labels for them are in {format_list(conventional_names, 3)}"
    raise LayoutError(message, *fixes)


def _add_splits(
    layout: ImageFileLayout,
    reader: LabelFileReader,
    labels: Mapping[str, Labels],
    roles: Mapping[str, DirectoryRole],
) -> ImageFileLayout:
    """Take the splits from the label files, and those of any other images from their directories."""
    if any(role.split for role in roles.values()):
        directories = set(map(get_directory, labels))
        splits = {
            directory: roles[directory].split if directory in roles else "train" for directory in directories
        }
        layout = replace(layout, directory_splits=splits)
    elif layout.label_files or not roles:
        layout = replace(layout, directory_splits=detect_splits_from_paths(labels))
    listed_splits = [
        split for path, split in merge_label_files(layout, reader, "split").items() if path in labels
    ]
    has_split_column = any(spec.split_column for spec in layout.label_files)
    is_all_train = len(listed_splits) == len(labels) and set(listed_splits) == {"train"}
    if not listed_splits or (is_all_train and not has_split_column):  # train.csv alone is the whole dataset
        return replace(layout, label_files=tuple(replace(spec, split=UNSPLIT) for spec in layout.label_files))
    # With only a test list, the other images are for training.
    return replace(layout, default_split=None if "train" in listed_splits else "train")


def _add_origins(
    layout: ImageFileLayout, files: FileIndex, has_unlisted_labels: bool, has_unlisted_splits: bool
) -> ImageFileLayout:
    label_origins = []
    split_origins = []
    group_origins = []
    if has_unlisted_labels:
        rule = "file names" if layout.label_pattern else "directory names"
        label_origins.append(f"the {rule} in {files.root.name or files.root}")
    if has_unlisted_splits and layout.directory_splits:
        split_origins.append(f"the directory names in {files.root.name or files.root}")
    for spec in layout.label_files:
        name = files.get_relative_path(spec.path)
        if spec.has_labels:
            label_origins.append(
                f"{f'column {spec.label_column}' if spec.label_column else 'the 0/1 columns'} of {name}"
            )
        if spec.split_column or spec.split:
            split_origins.append(f"column {spec.split_column} of {name}" if spec.split_column else name)
        if spec.group_column:
            group_origins.append(f"column {spec.group_column} of {name}")
    origins = Origins(
        format_list(label_origins, 3),
        format_list(split_origins, 3) or None,
        format_list(group_origins, 3) or None,
    )
    is_group_inferred = any(spec.group_column and spec.null_groups for spec in layout.label_files)
    return replace(layout, origins=origins, is_group_inferred=is_group_inferred)
