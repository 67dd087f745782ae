import pytest
import torch

from lit_vision.nets.stem import ConvStem, WhiteningStem


@pytest.mark.parametrize("stem_class", [ConvStem, WhiteningStem])
@pytest.mark.parametrize("patch_size", [2, 4, 16])
def test_stem_outputs_one_token_per_patch(stem_class, patch_size):
    grid = 32 // patch_size
    assert stem_class(24, patch_size)(torch.zeros(2, 3, 32, 32)).shape == (2, 24, grid, grid)


def test_stem_rejects_a_patch_size_that_is_not_a_power_of_two():
    with pytest.raises(ValueError, match="patch_size of 2, 4"):
        ConvStem(24, 6)
