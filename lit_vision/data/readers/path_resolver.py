"""Resolves the image column of a label file to paths, in time that is linear in the number of rows."""

import os
import re
from collections import defaultdict
from collections.abc import Container, Sequence
from functools import cached_property
from pathlib import Path
from urllib.parse import unquote

from lit_vision.data.index import normalize_numeric_id
from lit_vision.data.readers.file_index import IMAGE_SUFFIXES, Entries, FileIndex, Parts, get_suffix
from lit_vision.data.readers.names import find_split_in_path, normalize_unicode
from lit_vision.support.errors import InputError, format_list


class SuffixTrie:
    """Images whose paths end with the same `depth` components. Child nodes are built on first use."""

    def __init__(self, images: Entries, depth: int = 1) -> None:
        self.images = images
        self.depth = depth

    @cached_property
    def children(self) -> dict[str | None, SuffixTrie]:
        """The nodes by preceding directory name. None leads to the images whose whole path is matched."""
        images_by_name = defaultdict(list)
        for parts, path in self.images:
            images_by_name[parts[-self.depth - 1] if len(parts) > self.depth else None].append((parts, path))
        return {name: SuffixTrie(images, self.depth + 1) for name, images in images_by_name.items()}


class ImageLookup:
    """Finds images by file name, stem or numeric ID, preceded by any part of their directory path."""

    def __init__(self, images: Entries) -> None:
        images_by_name = defaultdict(list)
        for parts, path in images:
            for name in get_image_names(parts[-1]):
                images_by_name[name].append((parts, path))
        self.images_by_name: dict[str, Entries] = dict(images_by_name)
        self._directory_names = {name for parts, _ in images for name in parts[:-1]}
        self._tries: dict[str, SuffixTrie] = {}

    def find_matches(self, reference: str) -> Entries:
        """Return the images that share the longest path suffix with `reference`."""
        parts = [part for part in re.split(r"[/\\]", reference) if part not in ("", ".", "..")]
        *directories, name = parts or [""]
        if name not in self.images_by_name:
            name = normalize_numeric_id(name)
        images = self.images_by_name.get(name, [])
        if not directories or not images:
            return images
        node = self._tries.get(name) or self._tries.setdefault(name, SuffixTrie(images))
        while directories and directories[-1] in node.children:
            node = node.children[directories.pop()]
        if not directories or directories[-1] not in self._directory_names:
            return node.images
        # The reference names another directory of this source, so it must not fall back to a namesake.
        full_matches = node.children.get(None)
        return full_matches.images if full_matches and node.depth > 1 else []


def get_image_names(file_name: str) -> set[str]:
    stem = file_name.rpartition(".")[0]
    return {file_name, stem, normalize_numeric_id(stem)} - {""}


class PathResolver:
    """Resolves references: a path, a path or URL on another machine, or a file name, stem or numeric ID.

    The directory is listed only when a reference is not an existing path.
    """

    def __init__(self, files: FileIndex) -> None:
        self.files = files
        self._lookups: dict[Parts, ImageLookup] = {}

    def get_lookup(self, directory: Parts = ()) -> ImageLookup:
        """Return the lookup of the images below `directory`, which includes the excluded ones."""
        if directory not in self._lookups:
            images = self._images_by_ancestor.get(directory, []) if directory else self.files.tree.images
            self._lookups[directory] = ImageLookup(images)
        return self._lookups[directory]

    @cached_property
    def _images_by_ancestor(self) -> dict[Parts, Entries]:
        images = defaultdict(list)
        for entry in self.files.tree.images:
            for length in range(1, len(entry[0])):
                images[entry[0][:length]].append(entry)
        return images

    def is_image_name(self, text: str) -> bool:
        if get_suffix(text) in IMAGE_SUFFIXES:
            return True
        # A plain word is probably a header, and not worth listing a directory for.
        should_look_up = self.files.is_listed or re.search(r"[\d/\\]", text)
        return bool(should_look_up and self.get_lookup().find_matches(text))

    def resolve_references(
        self,
        table_path: Path,
        references: dict[int, str],
        splits: Sequence[str],
        has_split_column: bool,
        mask_paths: Container[str],
    ) -> list[str]:
        """Return a path for each reference. That of a missing image does not exist, so the scan reports it.

        Args:
            table_path: The label file.
            references: Its image column, by line number.
            splits: Each row's split, which chooses between train/1.jpg and test/1.jpg.
            has_split_column: Whether `splits` comes from a column, and not from the file's name.
            mask_paths: Like excluded images, these match a reference only if nothing else does.
        """
        directory = str(table_path.parent)
        scope: Parts = ()
        if table_path.parent.is_relative_to(self.files.root):
            scope = tuple(map(normalize_unicode, table_path.parent.relative_to(self.files.root).parts))
        paths = []
        matched_rows = {}  # by row: the split of the matched image's directory, and the literal path
        chosen_images: dict[tuple[str, str], Entries] = {}
        has_recurring_names = False
        for row, ((line_number, reference), split) in enumerate(zip(references.items(), splits, strict=True)):
            literal_path = os.path.normpath(os.path.join(directory, reference.replace("\\", "/")))
            paths.append(literal_path)
            if os.path.isfile(literal_path):
                continue
            if (reference, split) not in chosen_images:
                matches = self._find_in_scope(reference, scope, mask_paths)
                if len(matches) > 1 and split:
                    matches = _select_by_split(matches, split)
                    has_recurring_names = True
                if len(matches) > 1:
                    choices = format_list((path for _, path in matches), 3)
                    raise InputError(f"{table_path} line {line_number} could mean {choices}; give its path")
                chosen_images[reference, split] = matches
            for parts, path in chosen_images[reference, split]:
                matched_rows[row] = find_split_in_path(parts[:-1]), literal_path
                paths[row] = path

        # If a split's images are in its directory, test/1.jpg must not replace a missing train/1.jpg.
        if has_recurring_names or not has_split_column:
            own_splits = {split for row, (split, _) in matched_rows.items() if split and split == splits[row]}
            for row, (split, literal_path) in matched_rows.items():
                if splits[row] in own_splits and split and split != splits[row]:
                    paths[row] = literal_path
        return paths

    def _find_in_scope(self, reference: str, scope: Parts, mask_paths: Container[str]) -> Entries:
        """Search below the label file's directory, and then everywhere, unless that directory is a split."""
        scopes = [scope] if not scope or find_split_in_path(scope) else [scope, ()]
        omitted_matches: Entries = []
        for lookup in map(self.get_lookup, scopes):
            matches = lookup.find_matches(reference) or lookup.find_matches(unquote(reference))
            included_matches = [
                (parts, path)
                for parts, path in matches
                if path not in mask_paths and not self.files.is_excluded(path)
            ]
            if included_matches:
                return included_matches
            omitted_matches += matches[:1]
        return omitted_matches[:1]


def _select_by_split(matches: Entries, split: str) -> Entries:
    directory_splits = [find_split_in_path(parts[:-1]) for parts, _ in matches]
    pairs = list(zip(matches, directory_splits, strict=True))
    in_split = [entry for entry, directory_split in pairs if directory_split == split]
    return in_split or [entry for entry, directory_split in pairs if directory_split != "test"] or matches
