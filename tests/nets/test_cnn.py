import pytest
import torch
import torch.nn.functional as F

from lit_vision.nets.cnn import CNN, Whitening
from lit_vision.nets.local import ConvMlp, TokenBatchNorm
from lit_vision.support.errors import InputError


def test_whitening_gives_identity_covariance_for_smooth_images():
    torch.manual_seed(0)
    images = F.interpolate(torch.randn(16, 1, 8, 8), 32, mode="bilinear") + 0.3 * torch.randn(16, 3, 32, 32)
    positive, negative = Whitening(padding=0)(images).chunk(2, dim=1)
    components = (positive - negative).transpose(0, 1).flatten(1)
    torch.testing.assert_close(components.cov(), torch.eye(12), atol=0.05, rtol=0)


@pytest.mark.parametrize("size", [10, 28, 45])
def test_cnn_accepts_any_size_that_is_large_enough_for_its_pooling(size):
    assert CNN(7, size)(torch.randn(2, 3, size, size)).shape == (2, 7)


@pytest.mark.parametrize(
    ("settings", "message"), [({"image_size": 9}, "image_size"), ({"widths": 8}, "list")]
)
def test_cnn_rejects_invalid_settings(settings, message):
    with pytest.raises(InputError, match=message):
        CNN(7, **{"image_size": 32} | settings)


def test_conv_mlp_has_a_receptive_field_of_five_by_five_tokens():
    torch.manual_seed(0)
    tokens = torch.rand(1, 36, 8, requires_grad=True)
    mlp = ConvMlp(8, 32, 0.0, grid=6).eval()
    for parameter in mlp.parameters():
        torch.nn.init.uniform_(parameter)
    mlp(tokens)[0, 6].sum().backward()  # row 1, column 0
    has_gradient = tokens.grad.abs().sum(dim=2).view(6, 6) > 0
    assert has_gradient.nonzero().tolist() == [[row, column] for row in range(4) for column in range(3)]


@pytest.mark.parametrize("token_count", [9, 25])
def test_conv_mlp_rejects_another_token_count_even_if_it_is_a_square(token_count):
    with pytest.raises(InputError, match="no registers"):
        ConvMlp(8, 8, 0.0, grid=4)(torch.zeros(2, token_count, 8))


def test_token_batch_norm_matches_batch_norm_over_channels():
    torch.manual_seed(0)
    tokens = torch.randn(3, 8, 5).mT
    torch.testing.assert_close(TokenBatchNorm(8)(tokens), torch.nn.BatchNorm1d(8)(tokens.mT).mT)
