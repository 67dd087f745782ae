"""Detects groups from the subdirectories of the classes, such as one for each patient or video clip."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

from lit_vision.data.detection.column_names import PERSON_ENTITIES, infers_groups
from lit_vision.data.detection.directories import DirectoryRole
from lit_vision.data.index import ReaderOptions
from lit_vision.data.multilabel import Labels
from lit_vision.data.readers.errors import Fix, LayoutError
from lit_vision.data.readers.file_index import FileIndex, Parts, get_directory
from lit_vision.data.readers.layout import ImageFileLayout
from lit_vision.data.readers.names import find_split_in_name, to_snake_case
from lit_vision.support.errors import format_list, pluralize, require

PERSON_DIRECTORY = re.compile(rf"({'|'.join(PERSON_ENTITIES)})_?(id_?)?\d+")
MIN_UNGROUPED_DIRECTORY_COUNT = 12  # for a warning; fewer directories are usually the parts of a download


def add_directory_groups(
    layout: ImageFileLayout,
    files: FileIndex,
    labels: Mapping[str, Labels],
    roles: Mapping[str, DirectoryRole],
    options: ReaderOptions,
) -> ImageFileLayout:
    """Group the images by subdirectory, on request, by names like `patient12`, or if classes have several."""
    is_requested = options.group_by == "directory"
    has_group_column = any(spec.group_column for spec in layout.label_files)
    if not is_requested and (has_group_column or not infers_groups(options)):
        return layout
    directory_labels = {get_directory(path): names for path, names in labels.items()}
    located_roles = {
        directory: roles[directory]
        if directory in layout.directory_classes
        else _locate_class(files, directory, names, layout.directory_splits.get(directory, ""))
        for directory, names in directory_labels.items()
    }
    names = _find_group_names(located_roles)
    require(
        names or not is_requested,
        f"data.group_by is directory, but the images in {layout.root} are not in subdirectories",
    )
    class_count = len(set(labels.values()))
    if is_requested:
        return _add_groups(layout, names, located_roles)
    # With no more directories than classes, a name such as person1 is a label.
    person_names = _find_person_names(located_roles)
    if len(set(person_names.values())) > class_count:
        return _add_groups(layout, person_names, located_roles)

    class_groups: dict[str, set[str]] = {role.class_name: set() for role in located_roles.values()}
    for directory, name in names.items():
        class_groups[located_roles[directory].class_name].add(name)
    nested_classes = [class_name for class_name, groups in class_groups.items() if len(groups) > 1]
    if "" in class_groups:
        group_count = len(set(names.values()))
        if not max(class_count, MIN_UNGROUPED_DIRECTORY_COUNT) < group_count < len(labels):
            return layout
        cause = f"the {group_count:,} directories, such as {min(names.values())}, are not below classes"
    elif not nested_classes:
        return layout
    elif not all(class_groups.values()) or 2 * len(nested_classes) < len(class_groups):
        cause = f"only {format_list(nested_classes, 3)} has several subdirectories"
    else:
        _require_unambiguous_level(names, located_roles)
        return _add_groups(layout, names, located_roles)
    warning = (
        f"{cause}, so the images are not grouped; to keep each subdirectory in one split, "
        "add --data.group_by directory"
    )
    return replace(layout, warnings=(*layout.warnings, warning))


def _add_groups(
    layout: ImageFileLayout, names: Mapping[str, str], roles: Mapping[str, DirectoryRole]
) -> ImageFileLayout:
    # Equal names in different classes are one group, as for a patient with both benign and malignant images.
    # In different split directories they are not, because numbering often restarts there.
    groups = {}
    splits_by_name = defaultdict(set)
    for directory, name in names.items():
        split = roles[directory].split
        groups[directory] = f"{split}/{name}" if split else name
        splits_by_name[name].add(split)
    warnings = layout.warnings
    if shared_names := [name for name, splits in splits_by_name.items() if len(splits) > 1]:
        warnings += (
            f"several splits have subdirectories with the same {pluralize(len(shared_names), 'name')}: "
            f"{format_list(shared_names, 3)}; if each name is one subject, metrics are optimistically biased",
        )
    origin = f"the subdirectories, such as {min(names.values())}"
    origins = replace(layout.origins, groups=origin)
    return replace(
        layout, directory_groups=groups, is_group_inferred=True, origins=origins, warnings=warnings
    )


def _locate_class(files: FileIndex, directory: str, labels: Labels, split: str) -> DirectoryRole:
    """Return the role of a directory whose images are labeled by a file or a pattern."""
    relative_path = files.get_relative_path(f"{directory}/")
    parts: Parts = tuple(filter(None, relative_path.split("/")))
    class_name = next((name for name in parts if (name,) == labels), "")
    if class_name:
        parts = parts[parts.index(class_name) + 1 :]
    if split:
        split_depths = (depth + 1 for depth, name in enumerate(parts) if find_split_in_name(name) == split)
        parts = parts[next(split_depths, 0) :]
    return DirectoryRole(class_name, split, parts)


def _find_group_names(roles: Mapping[str, DirectoryRole]) -> dict[str, str]:
    """Return each directory's name at the first level where a class branches, as below `cat/images/`."""
    for depth in range(max(len(role.subpath) for role in roles.values())):
        names = {directory: role.subpath[depth] for directory, role in roles.items() if role.subpath[depth:]}
        branches = {(roles[directory].class_name, name) for directory, name in names.items()}
        if len(branches) > len({class_name for class_name, _ in branches}):
            return names
    return {directory: role.subpath[0] for directory, role in roles.items() if role.subpath}


def _find_person_names(roles: Mapping[str, DirectoryRole]) -> dict[str, str]:
    """Return each directory's outermost name like `patient12`, or nothing unless all have one."""
    names = {}
    for directory, role in roles.items():
        name = next((name for name in role.subpath if PERSON_DIRECTORY.fullmatch(to_snake_case(name))), None)
        if name is None:
            return {}
        names[directory] = name
    return names


def _require_unambiguous_level(names: Mapping[str, str], roles: Mapping[str, DirectoryRole]) -> None:
    """Reject a layout like `class/40X/P17`, whose next level has more names, each below several groups."""
    groups_by_child = defaultdict(set)
    for directory, name in names.items():
        subpath = roles[directory].subpath
        if children := subpath[subpath.index(name) + 1 :]:
            groups_by_child[children[0]].add(name)
    shared_children = [child for child, groups in groups_by_child.items() if len(groups) > 1]
    if len(shared_children) > len(set(names.values())):
        first_name = min(names.values())
        raise LayoutError(
            f"the groups could be the subdirectories such as {first_name}, or those below them, such as "
            f"{min(shared_children)}. For the latter, add a labels file with a `group` column",
            Fix(f"group by the level of {first_name}", {"group_by": "directory"}),
            Fix("ignore the groups", {"group_by": "none"}, is_fallback=True),
        )
