import copy

import pytest
import timm
import torch
import torch.nn.functional as F
from torch import nn

from lit_vision import TimmClassifier, ViTClassifier
from lit_vision.nets.cpu_kernels import apply_cpu_kernels, layers, winograd
from lit_vision.nets.cpu_kernels.attention import compute_attention
from lit_vision.nets.cpu_kernels.layers import FastDropout, OneDnnLinear, WinogradConv2d, apply_dropout
from lit_vision.nets.rotary import Rotary
from lit_vision.nets.vit import Attention, ViT


@pytest.fixture(autouse=True)
def set_seed():
    torch.manual_seed(0)


def get_layer_types(net):
    return {type(module) for module in net.modules()}


def test_apply_cpu_kernels_preserves_parameters_and_random_state():
    net = ViT(3, 16, width=8, depth=1, heads=2)
    assert not get_layer_types(net) & {OneDnnLinear, FastDropout}
    parameter_ids = [(name, id(parameter)) for name, parameter in net.named_parameters()]
    random_state = torch.get_rng_state()
    apply_cpu_kernels(net)
    assert [(name, id(parameter)) for name, parameter in net.named_parameters()] == parameter_ids
    assert torch.equal(torch.get_rng_state(), random_state)


def test_apply_cpu_kernels_preserves_shared_layers_hooks_and_mode():
    linear = nn.Linear(2, 2)
    linear.register_forward_hook(lambda layer, args, output: torch.ones_like(output))
    net = nn.Sequential(linear, linear, nn.Dropout()).eval()
    apply_cpu_kernels(net)
    assert [type(layer) for layer in net] == [OneDnnLinear, OneDnnLinear, FastDropout]
    assert net[0] is net[1]
    assert torch.equal(net(torch.zeros(4, 2)), torch.ones(4, 2))


def test_vit_classifier_uses_the_cpu_kernels():
    net = ViTClassifier(["a", "b"], {"size": 16}, width=8, depth=1, heads=2).net
    assert not get_layer_types(net) & {nn.Linear, nn.Dropout}
    assert net.blocks[0].attention.attention_function is compute_attention


def test_timm_classifier_uses_the_cpu_linear_layer_and_keeps_torch_dropout():
    net = TimmClassifier(["a", "b"], {"size": 32}, name="test_vit", pretrained=False).net
    assert get_layer_types(net) & {nn.Linear, OneDnnLinear, nn.Dropout, FastDropout} == {
        OneDnnLinear,
        nn.Dropout,
    }


@pytest.mark.parametrize(("image_size", "is_fused_in_bf16"), [(32, False), (288, True)])
def test_timm_attention_is_unfused_under_autocast_for_small_images(image_size, is_fused_in_bf16):
    original = timm.create_model("test_vit", img_size=image_size, patch_size=32, depth=1)
    apply_cpu_kernels(original)
    net = copy.deepcopy(original)  # the copy's hook must switch the copy's layers
    images = torch.zeros(1, 3, image_size, image_size)
    with torch.autocast("cpu"):
        net(images)
    assert net.blocks[0].attn.fused_attn == is_fused_in_bf16
    assert original.blocks[0].attn.fused_attn
    net(images)
    assert net.blocks[0].attn.fused_attn


def test_timm_attention_stays_unfused_if_the_caller_unfused_it():
    net = timm.create_model("test_vit", img_size=32, depth=1)
    apply_cpu_kernels(net)
    net.blocks[0].attn.fused_attn = False
    net(torch.zeros(1, 3, 32, 32))
    assert not net.blocks[0].attn.fused_attn


def test_timm_attention_switch_compiles_without_graph_breaks():
    net = timm.create_model("test_vit", img_size=32, depth=1)
    apply_cpu_kernels(net)
    with torch.autocast("cpu"):
        torch.compile(net, backend="eager", fullgraph=True)(torch.zeros(1, 3, 32, 32))
    assert not net.blocks[0].attn.fused_attn


def test_onednn_linear_matches_torch_outputs_and_gradients(monkeypatch):
    monkeypatch.setattr(layers, "_is_mkl_ignoring_avx512", lambda: True)
    reference = timm.create_model("test_vit", img_size=32, patch_size=4)
    converted = copy.deepcopy(reference)
    apply_cpu_kernels(converted)
    assert isinstance(converted.blocks[0].mlp.fc1, OneDnnLinear)
    images = torch.randn(20, 3, 32, 32)
    results = []
    for net in (converted, reference):
        logits = net(images)
        logits.square().sum().backward()
        gradients = {name: parameter.grad for name, parameter in net.named_parameters()}
        results.append({"logits": logits} | gradients)
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("probability", [0.1, 0.5, 0.99])
def test_dropout_drops_elements_independently_and_preserves_the_mean(probability):
    ones = torch.ones(100_001, 7, requires_grad=True)
    output = apply_dropout(ones, probability)
    output.sum().backward()
    assert output.unique().tolist() == pytest.approx([0, 1 / (1 - probability)])
    assert torch.equal(ones.grad, output)
    is_dropped = (output == 0).flatten()[:700_000].view(-1, 4).float()  # each row shares a random number
    assert is_dropped.mean(0).tolist() == pytest.approx([probability] * 4, abs=0.005)
    assert (is_dropped.T.corrcoef() - torch.eye(4)).abs().max() < 0.01


def test_attention_with_dropout_matches_torch_in_expectation():
    query, key, value = torch.randn(3, 1, 2, 5, 4).expand(-1, 20_000, -1, -1, -1)
    samples = compute_attention(query, key, value, dropout_p=0.2)
    expected = F.scaled_dot_product_attention(query[0], key[0], value[0])
    assert not torch.equal(samples[0], samples[1])
    torch.testing.assert_close(samples.mean(0), expected, atol=0.02, rtol=0)


@pytest.mark.parametrize(
    "options", [{"attn_mask": torch.eye(5, dtype=torch.bool)}, {"is_causal": True}, {"scale": 3.0}]
)
def test_attention_passes_other_arguments_to_torch(options):
    inputs = torch.randn(3, 1, 2, 5, 4, dtype=torch.bfloat16)
    expected = F.scaled_dot_product_attention(*inputs, **options)
    assert torch.equal(compute_attention(*inputs, **options), expected)


def test_rotary_attention_in_bf16_matches_fp32():
    attention = Attention(16, 2, 0.0, Rotary(8, grid=3))
    tokens = torch.randn(4, 9, 16)
    expected = attention(tokens, slice(None))
    apply_cpu_kernels(attention)
    with torch.autocast("cpu", torch.bfloat16):
        actual = attention(tokens, slice(None))
    torch.testing.assert_close(actual.float(), expected, atol=0.01, rtol=0)


@pytest.mark.parametrize("size", [1, 2, 3, 4, 7, 8, 9, 15, 16, 25])
def test_winograd_matches_conv2d_outputs_and_gradients(size):
    inputs = (torch.rand(3, 5, size, size, requires_grad=True), torch.randn(7, 5, 3, 3, requires_grad=True))
    outputs = (winograd.convolve(*inputs), F.conv2d(*inputs, padding=1))
    output_gradient = torch.randn_like(outputs[1])
    results = [(output, *torch.autograd.grad(output, inputs, output_gradient)) for output in outputs]
    for actual, expected in zip(*results, strict=True):
        assert (actual - expected).norm() < 3e-4 * expected.norm()


@pytest.mark.parametrize(
    "overrides",
    [{}, {"stride": 2}, {"padding": 0}, {"groups": 2}, {"bias": True}, {"padding_mode": "reflect"}],
)
def test_conv2d_uses_winograd_only_for_3x3_stride_1_in_training_mode(monkeypatch, overrides):
    monkeypatch.setattr(layers, "_is_mkl_ignoring_avx512", lambda: False)
    conv = WinogradConv2d(32, 32, 3, **{"padding": 1, "bias": False} | overrides)
    images = torch.randn(32, 32, 8, 8)
    expected = nn.Conv2d.forward(conv, images)
    torch.testing.assert_close(conv(images), expected, atol=2e-3, rtol=0)
    assert torch.equal(conv(images), expected) == bool(overrides)
    assert torch.equal(conv.eval()(images), expected)
