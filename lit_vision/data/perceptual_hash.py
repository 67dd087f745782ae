"""Detection of images that were resized or re-encoded.

A short perceptual hash finds duplicate candidates. Manufactured parts, scans and pages of text have similar
hashes without being duplicates, so `have_same_content` then compares the pixels.
"""

import hashlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image

THUMBNAIL_SIZE = 32
HASH_LENGTH = 48  # the mean color, then random projections, from which the image cannot be reconstructed
# Luma and two color differences. The latter have less weight, because JPEG preserves less of them.
CHANNEL_WEIGHTS = np.array([[0.299, 0.587, 0.114], [0.2, -0.2, 0], [0, -0.2, 0.2]])

TREE_COUNT = 4
LEAF_SIZE = 300
NEIGHBOR_COUNT = 8  # the distance to the neighbor of this rank estimates that between different images
CANDIDATE_DISTANCE_RATIO = 3.5

COMPARISON_SIZE = 128  # pixels; the highest resolution at which tiles are compared
TILE_SIZE = 4
TEXTURE_WINDOW_SIZE = 256
MIN_TEXTURE_STD = 4  # gray levels; weaker fine detail may consist of compression artifacts
MIN_TEXTURE_CORRELATION = 0.1


class Neighbors(NamedTuple):
    """The result of `find_neighbors`."""

    pairs: np.ndarray  # (pair_count, 2): the index of a query, and that of a reference
    distances: np.ndarray  # (pair_count,)
    background_distances: np.ndarray  # (hash_count,): from a query to its neighbor of rank NEIGHBOR_COUNT


def generate_random_signs(seed: bytes, count: int) -> np.ndarray:
    """Return `count` values of -1 or 1 that, unlike a library's generator, no upgrade can change."""
    is_negative_byte = np.frombuffer(hashlib.shake_128(seed).digest(count), np.int8) < 0
    return is_negative_byte * 2.0 - 1


def _build_projection() -> np.ndarray:
    """Return the matrix from a thumbnail to its hash. Checkpoints store hashes, so it must never change."""
    grid_size = THUMBNAIL_SIZE // 2  # compression hardly affects a blurred grid of half the resolution
    cell_count = grid_size**2
    projection_count = HASH_LENGTH - 3
    signs = generate_random_signs(b"sketch", cell_count * 3 * projection_count)
    projections = signs.reshape(cell_count, 3, projection_count)
    projections = (projections - projections.mean(axis=0)) / np.sqrt(projection_count) / grid_size
    means = np.broadcast_to(np.eye(3), (cell_count, 3, 3)) / cell_count
    centers = 2 * np.arange(grid_size) + 0.5
    offsets = np.subtract.outer(np.arange(THUMBNAIL_SIZE), centers)
    blur = (2 - np.abs(offsets)).clip(0)
    blur /= blur.sum(axis=0)
    weights = np.einsum("kc,pkn->pcn", CHANNEL_WEIGHTS, np.concatenate([means, projections], axis=2))
    return (np.kron(blur, blur) @ weights.reshape(cell_count, -1)).reshape(-1, HASH_LENGTH).astype(np.float32)


PROJECTION = _build_projection()


def create_thumbnail(image: Image.Image) -> bytes:
    """Return the RGB bytes of `image`, stretched to THUMBNAIL_SIZE."""
    if image.size != (THUMBNAIL_SIZE, THUMBNAIL_SIZE):
        image = image.resize((THUMBNAIL_SIZE, THUMBNAIL_SIZE), Image.Resampling.BILINEAR, reducing_gap=2)
    return image.tobytes()


def project_thumbnails(thumbnails: Iterable[bytes], projection: np.ndarray) -> np.ndarray:
    """Multiply each thumbnail's bytes by `projection`."""
    pixels = np.frombuffer(b"".join(thumbnails), np.uint8).reshape(-1, len(projection)).astype(np.float32)
    # The threads of numpy's matmul would keep spinning while the next images are decoded.
    return (torch.from_numpy(pixels) @ torch.from_numpy(projection)).numpy()


def compute_perceptual_hashes(thumbnails: Iterable[bytes]) -> np.ndarray:
    """Return hashes whose Euclidean distance approximates the RMS difference of the blurred images."""
    return project_thumbnails(thumbnails, PROJECTION)


def compute_distances(first_hashes: np.ndarray, second_hashes: np.ndarray) -> np.ndarray:
    """Return the Euclidean distance between corresponding rows."""
    return np.linalg.norm(first_hashes.astype(np.float32) - second_hashes, axis=-1)


def compute_tolerances(hashes: np.ndarray) -> np.ndarray:
    """Return the largest distance to a duplicate: a fraction of the contrast, plus a rounding margin."""
    return 0.2 * np.linalg.norm(hashes[:, 3:].astype(np.float32), axis=1) + 2


def find_duplicate_candidates(hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Find the pairs that are very near, or much nearer than other images.

    Returns:
        The pairs of indices, nearest first, and each pair's distance ratio: how many times nearer its images
        are to each other than to their neighbor of rank NEIGHBOR_COUNT.
    """
    all_hashes = np.ones(len(hashes), bool)
    tolerances = compute_tolerances(hashes)
    pairs, distances, background_distances = find_neighbors(hashes, all_hashes, all_hashes, tolerances)
    queries = pairs[:, 0]
    is_very_near = distances <= tolerances[queries] / 4
    is_isolated = distances <= background_distances[queries] / CANDIDATE_DISTANCE_RATIO
    pairs = pairs[is_very_near | is_isolated]
    pairs = np.unique(np.sort(pairs), axis=0)
    distances = compute_distances(*hashes[pairs.T])
    distance_ratios = background_distances[pairs].max(axis=1) / distances.clip(min=1e-3)
    order = distances.argsort(kind="stable")
    return pairs[order], distance_ratios[order]


def find_neighbors(
    hashes: np.ndarray, is_query: np.ndarray, is_reference: np.ndarray, tolerances: np.ndarray
) -> Neighbors:
    """Find up to NEIGHBOR_COUNT references per tree within each query's tolerance, with a random forest."""
    points = torch.from_numpy(hashes.astype(np.float32))
    limits = torch.from_numpy(tolerances)
    background_distances = 10 * limits  # for a query with fewer than NEIGHBOR_COUNT references
    pair_batches = [np.empty((0, 2), np.int64)]
    for seed in range(TREE_COUNT if len(points) > LEAF_SIZE else 1):
        for leaf in _iterate_leaves(points, torch.arange(len(points)), np.random.default_rng(seed)):
            queries = leaf[is_query[leaf.numpy()]]
            references = leaf[is_reference[leaf.numpy()]]
            if not (len(queries) and len(references)):
                continue
            query_points = points[queries] - points[leaf[0]]  # centered, to limit rounding errors
            reference_points = points[references] - points[leaf[0]]
            squared_norms = query_points.square().sum(1)
            # Squared distances minus the query's squared norm, which is added only where it is needed.
            scores = torch.addmm(reference_points.square().sum(1), query_points, reference_points.T, alpha=-2)
            self_rows = np.flatnonzero(is_reference[queries.numpy()])
            self_columns = np.flatnonzero(is_query[references.numpy()])
            scores.numpy()[self_rows, self_columns] = np.inf
            has_match = scores.amin(dim=1) + squared_norms <= limits[queries] ** 2
            if not has_match.any():
                continue

            queries = queries[has_match]
            distances = (scores[has_match] + squared_norms[has_match, None]).clamp(min=0).sqrt()
            nearest = distances.topk(min(NEIGHBOR_COUNT, len(references)), largest=False)
            if len(references) >= NEIGHBOR_COUNT:
                background_distances[queries] = background_distances[queries].minimum(nearest.values[:, -1])
            leaf_pairs = torch.stack(
                [queries[:, None].expand_as(nearest.indices), references[nearest.indices]], dim=-1
            )
            pair_batches.append(leaf_pairs[nearest.values <= limits[queries, None]].numpy())
    pairs = np.unique(np.concatenate(pair_batches), axis=0)
    return Neighbors(pairs, compute_distances(*hashes[pairs.T]), background_distances.numpy())


def _iterate_leaves(
    points: torch.Tensor, indices: torch.Tensor, rng: np.random.Generator
) -> Iterator[torch.Tensor]:
    """Yield the leaves of a random projection tree, which halves `indices` along the line between two."""
    if len(indices) <= LEAF_SIZE:
        yield indices
        return
    node_points = points.index_select(0, indices)
    start, end = rng.choice(len(indices), 2, replace=False)
    projections = node_points @ (node_points[start] - node_points[end])
    for half in indices[projections.argsort(stable=True)].chunk(2):
        yield from _iterate_leaves(points, half, rng)


def have_same_content(first_image: Image.Image, second_image: Image.Image) -> bool:
    """Return whether every tile agrees, up to what compression and resampling do to its texture."""
    column_count, row_count = (
        max(1, min(COMPARISON_SIZE, min(lengths) // 2) // TILE_SIZE)
        for lengths in zip(first_image.size, second_image.size, strict=True)
    )

    def extract_tiles(image: Image.Image, size: int) -> np.ndarray:
        resized = image.resize((column_count * size, row_count * size), Image.Resampling.BILINEAR)
        grid = np.asarray(resized, np.float32).reshape(row_count, size, column_count, size)
        return grid.swapaxes(1, 2).reshape(-1, size**2)

    gray_images = [first_image.convert("L"), second_image.convert("L")]
    first_tiles, second_tiles = (extract_tiles(image, TILE_SIZE) for image in gray_images)
    differences = np.sqrt(np.square(first_tiles - second_tiles).mean(axis=1))
    textures = np.minimum(*(extract_tiles(image, 2 * TILE_SIZE).std(axis=1) for image in gray_images))
    is_resized = first_image.size != second_image.size  # resizing may alias
    tolerances = textures + 3 if is_resized else 0.35 * textures + 2.5
    return bool((differences <= tolerances).all())


def have_independent_textures(first_image: Image.Image, second_image: Image.Image) -> bool:
    """Return whether both have strong fine detail that is uncorrelated, which downscaling would hide."""
    width, height = map(min, first_image.size, second_image.size, strict=True)
    half_width = min(TEXTURE_WINDOW_SIZE, width) // 2
    half_height = min(TEXTURE_WINDOW_SIZE, height) // 2
    if min(half_width, half_height) < TEXTURE_WINDOW_SIZE // 8:  # too few pixels to estimate a correlation
        return False

    def extract_detail(image: Image.Image) -> np.ndarray:
        """Return the central window minus the mean of each 2 x 2 block."""
        resized = np.asarray(image.convert("L").resize((width, height), Image.Resampling.BILINEAR))
        window = resized[height // 2 - half_height :, width // 2 - half_width :]
        blocks = window[: 2 * half_height, : 2 * half_width].reshape(half_height, 2, half_width, 2)
        return blocks - blocks.mean(axis=(1, 3), keepdims=True)

    first_detail = extract_detail(first_image)
    second_detail = extract_detail(second_image)
    if min(first_detail.std(), second_detail.std()) < MIN_TEXTURE_STD:
        return False
    correlation = (first_detail * second_detail).mean() / (first_detail.std() * second_detail.std())
    return bool(correlation < MIN_TEXTURE_CORRELATION)
