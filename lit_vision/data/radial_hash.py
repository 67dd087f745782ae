"""Detection of center crops, of any aspect ratio, whether or not they were resized afterward.

A radial hash holds a few random projections of each of several rings around the image's center. The radii
form a geometric series, so cropping only shifts the hash along its ring axis.
"""

from collections.abc import Iterable, Iterator
from functools import cache

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from lit_vision.data.perceptual_hash import (
    CHANNEL_WEIGHTS,
    NEIGHBOR_COUNT,
    generate_random_signs,
    project_thumbnails,
)

# Checkpoints store radial hashes, so these constants and `_build_projection` must never change.
THUMBNAIL_SIZE = 64
RING_COUNT = 12  # from the outermost inward
RING_SPACING = 0.15  # in log radius
RING_HALF_WIDTH = 2  # in ring spacings; rings overlap, so that they can be interpolated
MAX_HARMONIC = 4  # around a ring; higher ones would be sensitive to an offset of half a pixel
PROJECTIONS_PER_RING = 8
RADIAL_HASH_SHAPE = (RING_COUNT, PROJECTIONS_PER_RING)

COMPARED_RING_COUNT = 7  # the other five allow crops down to exp(-5 * 0.15) = 47% of the shorter edge
SHIFT_COUNT = 41  # steps of 1.9% in scale
NOISE_FLOOR = 0.1  # gray levels; added to each distance, so that uniform images do not match
MAX_RELATIVE_DISTANCE = 0.4  # as a fraction of the query's variation between rings
MIN_DISTANCE_RATIO = 4
# Similar objects in the same framing are nearest at the first shifts, so those need stronger evidence.
UNZOOMED_SHIFT_COUNT = 2
MIN_UNZOOMED_DISTANCE_RATIO = 8
BLOCK_SIZE = 1024  # rows of a distance matrix, and the number of references that is never partitioned
NO_MATCH = -1


def create_center_thumbnail(image: Image.Image) -> bytes:
    """Return the RGB bytes of the largest centered square of `image`, at THUMBNAIL_SIZE."""
    edge = min(image.size)
    left = (image.width - edge) / 2
    top = (image.height - edge) / 2
    box = (left, top, left + edge, top + edge)
    size = (THUMBNAIL_SIZE, THUMBNAIL_SIZE)
    return image.resize(size, Image.Resampling.BILINEAR, box, reducing_gap=2).tobytes()


def compute_radial_hashes(thumbnails: Iterable[bytes]) -> np.ndarray:
    """Return the hashes of center thumbnails, shape (image_count, *RADIAL_HASH_SHAPE)."""
    projection = _build_projection()
    mid_gray_hash = 128 * projection.sum(axis=0)  # subtracted, since float16 is more precise near zero
    return (project_thumbnails(thumbnails, projection) - mid_gray_hash).reshape(-1, *RADIAL_HASH_SHAPE)


def match_center_crops(query_hashes: np.ndarray, reference_hashes: np.ndarray) -> np.ndarray:
    """Return for each query the index of the reference that it is a center crop of, or NO_MATCH.

    At some shift, that reference must be near the query, and several times nearer than the query's neighbor
    of rank NEIGHBOR_COUNT.
    """
    query_rings = torch.from_numpy(query_hashes[:, :COMPARED_RING_COUNT].astype(np.float32))
    variations = (query_rings - query_rings.mean(dim=1, keepdim=True)).square().mean(dim=(1, 2)).sqrt()
    limits = MAX_RELATIVE_DISTANCE * variations - NOISE_FLOOR
    scale = query_rings[0].numel() ** -0.5  # makes a Euclidean distance an RMS difference
    queries = scale * query_rings.flatten(1)
    reference_rings = torch.from_numpy(reference_hashes.astype(np.float32))

    best_indices = torch.full((len(queries),), NO_MATCH)
    best_distances = torch.full((len(queries),), torch.inf)
    required_ratios = torch.zeros(len(queries))
    background_distances = torch.full((len(queries),), torch.inf)
    rng = np.random.default_rng(0)
    for step, shift in enumerate(np.linspace(0, RING_COUNT - COMPARED_RING_COUNT, SHIFT_COUNT)):
        references = (scale * _build_shift_matrix(shift) @ reference_rings).flatten(1)
        blocks = _iterate_blocks(
            queries, torch.arange(len(queries)), references, torch.arange(len(references)), rng
        )
        for rows, columns in blocks:
            origin = references[columns[0]]  # centering limits rounding errors
            distances = torch.cdist(queries[rows] - origin, references[columns] - origin)
            is_near = distances.amin(dim=1) <= limits[rows]
            rows = rows[is_near]
            nearest = distances[is_near].topk(min(NEIGHBOR_COUNT, len(columns)), largest=False)
            if len(columns) >= NEIGHBOR_COUNT:
                background_distances[rows] = background_distances[rows].minimum(nearest.values[:, -1])
            is_better = nearest.values[:, 0] < best_distances[rows]
            rows = rows[is_better]
            best_indices[rows] = columns[nearest.indices[is_better, 0]]
            best_distances[rows] = nearest.values[is_better, 0]
            is_zoomed = step >= UNZOOMED_SHIFT_COUNT
            required_ratios[rows] = MIN_DISTANCE_RATIO if is_zoomed else MIN_UNZOOMED_DISTANCE_RATIO
    is_match = required_ratios * (best_distances + NOISE_FLOOR) <= background_distances
    return torch.where(is_match, best_indices, NO_MATCH).numpy()


def _iterate_blocks(
    queries: Tensor, rows: Tensor, references: Tensor, columns: Tensor, rng: np.random.Generator
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the blocks of the distance matrix to compute: all if it is small, else by random hyperplanes.

    Each shift gets different hyperplanes, so a pair that is separated at one is compared at the next.
    """
    if len(columns) <= BLOCK_SIZE or len(rows) * len(columns) <= 4 * BLOCK_SIZE**2:
        if len(rows):
            yield from ((block_rows, columns) for block_rows in rows.split(BLOCK_SIZE))
        return
    start, end = columns[rng.choice(len(columns), 2, replace=False).tolist()]
    normal = references[end] - references[start]
    projections, order = (references[columns] @ normal).sort(stable=True)
    middle = len(columns) // 2
    is_below = queries[rows] @ normal < projections[middle]
    yield from _iterate_blocks(queries, rows[is_below], references, columns[order[:middle]], rng)
    yield from _iterate_blocks(queries, rows[~is_below], references, columns[order[middle:]], rng)


def _compute_ring_weights(positions: np.ndarray, ring_count: int) -> np.ndarray:
    """Return each ring's Hann window at `positions`, which are in ring spacings from the outermost ring."""
    offsets = (positions[:, None] - np.arange(ring_count)) / RING_HALF_WIDTH
    return np.cos(np.pi / 2 * offsets.clip(-1, 1)) ** 2


@cache
def _build_shift_matrix(shift: float) -> Tensor:
    """Return the least-squares interpolation from all rings to the compared ones, moved inward by `shift`."""
    positions = np.arange(-RING_HALF_WIDTH, RING_COUNT - 1 + RING_HALF_WIDTH, 0.05)
    stored_rings = _compute_ring_weights(positions, RING_COUNT)
    shifted_rings = _compute_ring_weights(positions - shift, COMPARED_RING_COUNT)
    return torch.from_numpy(np.linalg.lstsq(stored_rings, shifted_rings)[0].T).float()


@cache
def _build_projection() -> np.ndarray:
    """Return the matrix from a center thumbnail to its flattened hash."""
    coordinates = (np.arange(THUMBNAIL_SIZE) + 0.5) / (THUMBNAIL_SIZE / 2) - 1
    points = (coordinates + 1j * coordinates[:, None]).ravel()
    radii = np.abs(points)
    # Dividing by the squared radius makes the weights uniform in log-polar coordinates.
    rings = _compute_ring_weights(-np.log(radii) / RING_SPACING - RING_HALF_WIDTH, RING_COUNT)
    rings /= radii[:, None] ** 2
    rings /= rings.sum(axis=0)

    phases = np.angle(points)[:, None] * np.arange(1, MAX_HARMONIC + 1)
    harmonics = np.hstack([np.full((len(points), 1), 0.5), np.cos(phases), np.sin(phases)])
    signs = generate_random_signs(b"radial", harmonics.shape[1] * 3 * PROJECTIONS_PER_RING)
    mixtures = np.einsum("hkn,kc->hcn", signs.reshape(-1, 3, PROJECTIONS_PER_RING), CHANNEL_WEIGHTS)
    weights = np.einsum("pr,pcn->pcrn", rings, np.tensordot(harmonics, mixtures, axes=1))
    return weights.reshape(3 * len(points), -1).astype(np.float32)
