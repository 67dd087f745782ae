import pytest
import torch
from timm.optim.muon import zeropower_via_newtonschulz

from lit_vision.nets.cnn import CNN
from lit_vision.nets.vit import ViT
from lit_vision.optim.groups import build_parameter_groups
from lit_vision.optim.muon import Muon
from lit_vision.optim.newton_schulz import normalize_matrices, orthogonalize


@pytest.fixture(autouse=True)
def set_seed():
    torch.manual_seed(0)


def apply_muon_steps(weight, gradients, **settings):
    weight = weight.clone().requires_grad_()
    optimizer = Muon([{"params": [weight], "muon": True, "lr": 0.01, "weight_decay": 0}], **settings)
    for gradient in gradients:
        weight.grad = torch.empty_like(weight).copy_(gradient)
        optimizer.step()
    return weight.detach()


@pytest.mark.parametrize("iterations", [5, 6])  # composed, and one at a time
def test_orthogonalization_of_mixed_shapes_matches_timm(iterations):
    shapes = [(12, 40), (1, 5), (40, 12), (12, 12), (16, 12), (12, 30)]
    batches = [torch.randn(3, *shape) * torch.tensor([1e-2, 1, 100]).view(3, 1, 1) for shape in shapes]
    expected = [
        zeropower_via_newtonschulz(
            matrix.clone(), iterations, [(3.4445, -4.775, 2.0315)], dtype=torch.float32
        )
        for batch in batches
        for matrix in batch
    ]
    normalize_matrices(batches)
    actual = [matrix for batch in orthogonalize(batches, iterations) for matrix in batch]
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("column_count", [48, 400])
@pytest.mark.parametrize("iterations", [1, 3, 5, 10])
def test_orthogonalization_of_a_low_rank_matrix_matches_float64(iterations, column_count):
    matrices = torch.randn(2, 48, 4) @ torch.randn(2, 4, column_count) + 0.01 * torch.randn(
        2, 48, column_count
    )
    normalize_matrices([matrices])
    (actual,) = orthogonalize([matrices], iterations)
    (expected,) = orthogonalize([matrices.double()], iterations)
    assert (actual - expected).norm() < 1e-3 * expected.norm()


def test_steps_match_torch_muon_for_matrices_and_adamw_for_vectors():
    actual = [torch.randn(shape, requires_grad=True) for shape in [(24, 8), (24, 8), (8, 24), (8,)]]
    expected = [parameter.detach().clone().requires_grad_() for parameter in actual]
    settings = {"lr": 0.1, "weight_decay": 0.1}
    groups = [{"params": actual[:3], "muon": True, **settings}, {"params": actual[3:], **settings}]
    optimizers = [
        Muon(groups, fused=True),
        torch.optim.Muon(expected[:3], momentum=0.9, **settings),
        torch.optim.AdamW(expected[3:], **settings),
    ]
    for _ in range(4):
        for parameter, reference in zip(actual, expected, strict=True):
            parameter.grad = torch.randn_like(parameter)
            reference.grad = parameter.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(actual, expected, atol=0.015, rtol=0)  # torch's Muon computes in bfloat16


def test_head_norms_and_position_embedding_use_adamw():
    net = ViT(3, 8, patch_size=2, width=8, depth=1, heads=2)
    groups = build_parameter_groups(net, net, net.head, 1e-3, 0.05, {}, muon_lr=0.02)
    settings = {parameter: (group["muon"], group["lr"]) for group in groups for parameter in group["params"]}
    for parameter in (net.head.weight, net.norm.weight, net.positions):
        assert settings[parameter] == (False, 1e-3)
    for parameter in (net.patches.weight, net.blocks[0].mlp.up.weight):
        assert settings[parameter] == (True, 0.02)


def test_norm_bias_lr_applies_only_to_batch_norm_biases():
    net = CNN(3, 16, [8])
    groups = build_parameter_groups(net, net, net.head, 1e-3, 0.05, {}, muon_lr=0.02, norm_bias_lr=0.5)
    parameters = {parameter for group in groups if group["lr"] == 0.5 for parameter in group["params"]}
    assert parameters == {conv[2].bias for conv in net.features[1:]}


def test_updates_do_not_depend_on_the_memory_format():
    weight, *gradients = torch.randn(4, 6, 5, 3, 3)
    channels_last = weight.contiguous(memory_format=torch.channels_last)
    expected = apply_muon_steps(weight, gradients, even_rows=True)
    torch.testing.assert_close(apply_muon_steps(channels_last, gradients, even_rows=True), expected)


def test_kernel_rate_normalizes_and_scales_only_convolutions():
    kernel = torch.full((4, 5, 3, 3), 7.0)
    matrix = torch.full((4, 5), 7.0)
    normalized = apply_muon_steps(kernel, [0 * kernel], kernel_rate=10)
    assert normalized.flatten(1).norm(dim=1) == pytest.approx([1] * 4)
    update = apply_muon_steps(0 * kernel, [kernel])
    torch.testing.assert_close(apply_muon_steps(kernel, [kernel], kernel_rate=10), normalized + 10 * update)
    assert torch.equal(apply_muon_steps(matrix, [0 * matrix], kernel_rate=10, even_rows=True), matrix)


def test_even_rows_equalizes_row_norms_and_preserves_the_frobenius_norm():
    gradient = torch.randn(12, 4) * torch.arange(1, 13)[:, None]
    update = apply_muon_steps(torch.zeros(12, 4), [gradient])
    normalized = apply_muon_steps(torch.zeros(12, 4), [gradient], even_rows=True)
    torch.testing.assert_close(normalized.norm(dim=1), (update.norm() / 12**0.5).expand(12))


@pytest.mark.parametrize("bf16", [False, True])
def test_joint_step_equals_separate_steps_and_keeps_the_stored_state_layout(bf16):
    shapes = [(6, 4, 3, 3), (24, 6), (6, 4, 3, 3), (6, 6), (6, 24), (8, 2, 2, 2)]
    settings = {"even_rows": True, "kernel_rate": 10, "iterations": 3, "bf16": bf16}
    weights = [torch.randn(shape, requires_grad=True) for shape in shapes]
    gradients = [torch.randn(3, *shape) * 10**index for index, shape in enumerate(shapes)]
    expected = [
        apply_muon_steps(weight.detach(), steps, **settings)
        for weight, steps in zip(weights, gradients, strict=True)
    ]
    optimizer = Muon([{"params": weights, "muon": True, "lr": 0.01, "weight_decay": 0}], **settings)
    for step in range(3):
        for weight, steps in zip(weights, gradients, strict=True):
            weight.grad = steps[step].clone()
        optimizer.step()
    torch.testing.assert_close(weights, expected, atol=2e-3 if bf16 else 1e-5, rtol=0)
    states = optimizer.state_dict()["state"]
    assert states.keys() == {0, 1, 3, 4, 5}  # the first parameter of each shape
    state_shapes = {name: tuple(tensor.shape) for name, tensor in states[0].items()}
    assert state_shapes == {"momentum": (2, 6, 4, 3, 3), "step": (), "row_squares": (2, 6, 1)}
