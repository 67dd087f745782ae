import io

import numpy as np
import pytest
from PIL import Image

from lit_vision.data.perceptual_hash import (
    HASH_LENGTH,
    NEIGHBOR_COUNT,
    TREE_COUNT,
    compute_perceptual_hashes,
    create_thumbnail,
    find_duplicate_candidates,
    have_independent_textures,
    have_same_content,
)
from tests.samples import encode_image, generate_photo, generate_washer_image


def test_planted_duplicates_are_the_only_candidates_among_thousands():
    rng = np.random.default_rng(0)
    hashes = rng.normal(0, 6, (5000, HASH_LENGTH))
    hashes[4800:] = hashes[:200] + rng.normal(0, 0.2, (200, HASH_LENGTH))
    pairs, distance_ratios = find_duplicate_candidates(hashes)
    assert sorted(pairs.tolist()) == [[index, 4800 + index] for index in range(200)]
    assert distance_ratios.min() > 20


def test_candidate_count_is_linear_for_equal_hashes():
    pairs, _ = find_duplicate_candidates(np.zeros((5000, HASH_LENGTH)))
    assert 0 < len(pairs) <= 5000 * NEIGHBOR_COUNT * TREE_COUNT


@pytest.mark.parametrize("colors", [["black"], ["black", "red", "white"]])
def test_uniform_colors_are_not_candidates(colors):
    hashes = compute_perceptual_hashes(
        create_thumbnail(Image.new("RGB", (20, 20), color)) for color in colors
    )
    pairs, _ = find_duplicate_candidates(hashes)
    assert not len(pairs)


def test_hash_values_match_those_in_checkpoints():
    thumbnail = create_thumbnail(Image.linear_gradient("L").convert("RGB"))
    assert compute_perceptual_hashes([thumbnail])[0, :5] == pytest.approx([128, 0, 0, -5.1, -1.6], abs=0.1)


def test_pixel_comparison_accepts_resizing_and_rejects_a_moved_scratch():
    assert have_same_content(generate_photo(0, 0), generate_photo(0, 0).resize((70, 52)))
    assert have_same_content(generate_washer_image(1), generate_washer_image(1).resize((120, 120)))
    assert not have_same_content(generate_washer_image(1), generate_washer_image(2))


def test_texture_comparison_accepts_reencoding_and_rejects_independent_noise():
    pixels = np.random.default_rng(0).normal(128, 12, (2, 300, 300)).astype(np.uint8)
    texture, other_texture = map(Image.fromarray, pixels)
    assert have_independent_textures(texture, other_texture)
    reencoded = Image.open(io.BytesIO(encode_image(texture, "JPEG", quality=40)))
    for duplicate in (reencoded, texture.resize((200, 200)), texture.resize((600, 600))):
        assert not have_independent_textures(texture, duplicate)
