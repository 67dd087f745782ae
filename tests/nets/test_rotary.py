import pytest
import torch

from lit_vision.nets.rotary import Rotary


@pytest.fixture(autouse=True)
def set_seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_attention_scores_depend_only_on_relative_position(dtype):
    rotary = Rotary(16, grid=4)
    query, key = torch.randn(2, 1, 1, 1, 16, dtype=dtype).expand(-1, -1, -1, 16, -1)
    scores = (rotary(query) @ rotary(key).mT).view(4, 4, 4, 4)  # the query's row and column, then the key's
    torch.testing.assert_close(scores[0, 0, :3, :2], scores[1, 2, 1:, 2:], atol=1e-5, rtol=0)
    assert len(scores[0, 0].round(decimals=3).unique()) == 16


def test_complex_multiplication_matches_the_real_rotation():
    rotary = Rotary(8, grid=3)
    vectors = torch.randn(2, 2, 9, 8)
    torch.testing.assert_close(rotary(vectors), rotary(vectors.double()).float())


def test_prefix_tokens_are_not_rotated():
    vectors = torch.randn(2, 2, 11, 8)
    expected = torch.cat([vectors[:, :, :2], Rotary(8, grid=3)(vectors[:, :, 2:])], dim=2)
    assert torch.equal(Rotary(8, grid=3, num_prefix_tokens=2)(vectors), expected)
