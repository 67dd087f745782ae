"""Finds segmentation masks: images that are named after a photo of the same class, and have few shades."""

import re
from collections import defaultdict

from lit_vision.data.detection.thumbnails import has_few_shades, sample_evenly
from lit_vision.data.readers.file_index import Entries, Parts, get_suffix
from lit_vision.data.readers.names import find_split_in_name

MASK_WORD = re.compile(
    r"masks?|trimaps?|seg(?:s|mentations?|maps?)?|annotations?|ground.?truths?|gts?|labels?", re.IGNORECASE
)
MASK_DIRECTORY = re.compile(
    rf"(?:.*[\W_])?(?:{MASK_WORD.pattern})(?:[\W_].*)?|Segmentation\w+", re.IGNORECASE
)
IMAGE_DIRECTORY = re.compile(r"(jpeg)?images?|imgs?", re.IGNORECASE)
TAGGED_STEM = re.compile(r"(?P<stem>.+?)[-_. ](?P<tag>[A-Za-z]+)(?:_\d\d?)?")  # x_mask or x_mask_1, for x
LOSSLESS_SUFFIXES = (".png", ".bmp", ".gif", ".tif", ".tiff")
SAMPLED_PAIR_COUNT = 5  # for each naming scheme

Pairs = list[tuple[str, str]]  # the paths of a possible mask and of its photo


def find_masks(images: Entries) -> frozenset[str]:
    """Return the paths of the masks. A name is not enough: `mask/1.jpg` beside `no_mask/1.jpg` is a class."""
    masks: set[str] = set()
    schemes = _pair_within_directories(images) | _pair_across_directories(images)
    for (scheme, name), pairs in schemes.items():
        is_mask_word = bool(MASK_WORD.fullmatch(name))
        sample = sample_evenly(pairs, SAMPLED_PAIR_COUNT)
        if scheme == "beside_images" and is_mask_word:
            mask_count = len(sample)
        else:
            # Drawings also have few shades, so the photo must have many, unless the tag matches MASK_WORD.
            may_equal_photo = scheme == "tag" and is_mask_word
            mask_count = sum(
                has_few_shades(mask) and (may_equal_photo or not has_few_shades(photo))
                for mask, photo in sample
            )
        if 2 * mask_count > len(sample):
            masks.update(mask for mask, _ in pairs)
    return frozenset(masks)


def _get_stem(parts: Parts) -> str:
    return parts[-1].rpartition(".")[0]


def _pair_within_directories(images: Entries) -> dict[tuple[str, str], Pairs]:
    """Pair `x_mask.png` or `x.png` with `x.jpg` in the same directory, by tag or by suffixes."""
    paths_by_stem: dict[Parts, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for parts, path in images:
        paths_by_stem[parts[:-1]][_get_stem(parts)].append(path)
    schemes: dict[tuple[str, str], Pairs] = defaultdict(list)
    for stems in paths_by_stem.values():
        for stem, paths in stems.items():
            if (match := TAGGED_STEM.fullmatch(stem)) and match["stem"] in stems:
                schemes["tag", match["tag"].lower()] += [(path, stems[match["stem"]][0]) for path in paths]
            elif stem and len(paths) > 1:
                for mask, photo in ((mask, photo) for mask in paths for photo in paths if mask != photo):
                    if get_suffix(mask) in LOSSLESS_SUFFIXES:
                        schemes["suffix", get_suffix(mask) + get_suffix(photo)].append((mask, photo))
    return schemes


def _pair_across_directories(images: Entries) -> dict[tuple[str, str], Pairs]:
    """Pair the images under a directory such as `masks` with the photos under that directory's parent."""
    directories = {parts[:-1] for parts, _ in images}
    mask_roots: dict[Parts, Parts] = {}  # by directory: its outermost ancestor that has a mask's name
    for directory in directories:
        for depth, name in enumerate(directory):
            if MASK_DIRECTORY.fullmatch(name):
                mask_roots.setdefault(directory, directory[: depth + 1])
    if not mask_roots:
        return {}
    parents = {mask_root[:-1] for mask_root in mask_roots.values()}
    photos = {
        (parts[:depth], _get_stem(parts)): path
        for parts, path in images
        if parts[:-1] not in mask_roots
        for depth in range(len(parts))
        if parts[:depth] in parents
    }
    image_directory_parents = {
        directory[:depth]
        for directory in directories
        for depth, name in enumerate(directory)
        if IMAGE_DIRECTORY.fullmatch(name)
    }
    # A directory is inside a class, and not itself a class, if several classes have a mask directory.
    class_paths = {mask_root: _get_class_path(mask_root) for mask_root in set(mask_roots.values())}
    is_in_several_classes = len(set(filter(None, class_paths.values()))) > 1

    schemes = defaultdict(list)
    for parts, path in images:
        if not (mask_root := mask_roots.get(parts[:-1], ())):
            continue
        parent = mask_root[:-1]
        photo = photos.get((parent, _get_stem(parts)))
        if not photo and (match := TAGGED_STEM.fullmatch(_get_stem(parts))):
            photo = photos.get((parent, match["stem"]))
        if photo and parent in image_directory_parents:
            schemes["beside_images", mask_root[-1]].append((path, photo))
        elif photo and parent:
            class_path = class_paths[mask_root]
            # `cat/cat GT` and `dog/dog GT` are one naming scheme.
            name = mask_root[-1].removeprefix(class_path[-1]) if class_path else mask_root[-1]
            if (class_path and is_in_several_classes) or parent in directories:
                schemes["inside_class", name].append((path, photo))
    return schemes


def _get_class_path(mask_root: Parts) -> Parts:
    """Return the path up to `class` in `class/masks` or `class/split/masks`. It is empty if there is none."""
    parent = mask_root[:-1]
    return parent[:-1] if parent and find_split_in_name(parent[-1]) else parent
