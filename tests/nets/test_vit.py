import pytest
import torch
from timm.models import VisionTransformer

from lit_vision.nets.cpu_kernels import apply_cpu_kernels
from lit_vision.nets.vit import Residual, ViT
from lit_vision.support.errors import InputError

TIMM_NAMES = {
    "patches.": "patch_embed.proj.",
    "class_token": "cls_token",
    "positions": "pos_embed",
    "registers": "reg_token",
    "add_attention.scale": "ls1.gamma",
    "add_mlp.scale": "ls2.gamma",
    "attention_norm": "norm1",
    "mlp_norm": "norm2",
    "attention.qkv": "attn.qkv",
    "attention.out": "attn.proj",
    "mlp.up": "mlp.fc1",
    "mlp.out": "mlp.fc2",
}


def rename_for_timm(tensors):
    for pattern, replacement in TIMM_NAMES.items():
        tensors = {name.replace(pattern, replacement): tensor for name, tensor in tensors.items()}
    return tensors


def build_vit(**options):
    torch.manual_seed(0)
    return ViT(num_classes=7, image_size=16, patch_size=4, width=24, depth=3, heads=3, **options)


def build_timm_vit(pool, **options):
    if pool == "mean":
        options |= {"global_pool": "avg", "class_token": False, "fc_norm": False}
    return VisionTransformer(16, 4, num_classes=7, embed_dim=24, depth=3, num_heads=3, **options).double()


def copy_to_timm_with_registers(net, pool):
    weights = rename_for_timm(net.state_dict())
    class_positions, patch_positions = weights["pos_embed"].tensor_split([int(pool == "class")], dim=1)
    register_positions = torch.zeros(1, 3, 24)  # only timm adds a position embedding to the registers
    weights["pos_embed"] = torch.cat([class_positions, register_positions, patch_positions], dim=1)
    reference = build_timm_vit(pool, reg_tokens=3)
    reference.load_state_dict(weights)
    return reference


def compute_logits_and_gradients(net, images):
    logits = net(images)
    logits.square().sum().backward()
    return logits, {name: parameter.grad for name, parameter in net.named_parameters()}


@pytest.mark.parametrize("layer_scale", [None, 0.1])
@pytest.mark.parametrize("pool", ["class", "mean"])
def test_logits_and_gradients_match_timm(pool, layer_scale):
    net = build_vit(pool=pool, layer_scale=layer_scale).double()
    for parameter in net.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    reference = build_timm_vit(pool, init_values=layer_scale)
    reference.load_state_dict(rename_for_timm(net.state_dict()))
    images = torch.randn(5, 3, 16, 16, dtype=torch.double)

    logits, gradients = compute_logits_and_gradients(net, images)
    expected_logits, expected_gradients = compute_logits_and_gradients(reference, images)

    torch.testing.assert_close(logits, expected_logits)
    torch.testing.assert_close(rename_for_timm(gradients), expected_gradients)


@pytest.mark.parametrize("pool", ["class", "mean"])
def test_registers_match_timm(pool):
    net = build_vit(pool=pool, registers=3).double()
    images = torch.randn(5, 3, 16, 16, dtype=torch.double)
    torch.testing.assert_close(net(images), copy_to_timm_with_registers(net, pool)(images))


@pytest.mark.parametrize("dropped_count", [1, 10])
@pytest.mark.parametrize("pool", ["class", "mean"])
def test_token_dropping_with_registers_matches_timm(pool, dropped_count):
    net = build_vit(pool=pool, registers=3).double()
    images = torch.randn(5, 3, 16, 16, dtype=torch.double)
    reference = copy_to_timm_with_registers(net, pool)
    reference.patch_drop.register_forward_hook(lambda module, args, tokens: tokens[:, :-dropped_count])
    tokens = net.embed(images)[:, :-dropped_count]
    torch.testing.assert_close(net.head(net.pool(net.encode(tokens, net.blocks))), reference(images))


def test_mean_pooling_ignores_prepended_tokens():
    net = build_vit(pool="mean", registers=3)
    tokens = torch.randn(2, 5 + 3 + 16, 24)
    assert torch.equal(net.pool(tokens), net.pool(tokens[:, 5:]))


def test_mean_pooling_rejects_an_input_without_patch_tokens():
    with pytest.raises(InputError, match="no patch tokens"):
        build_vit(pool="mean", registers=3).pool(torch.zeros(2, 3, 24))


@pytest.mark.parametrize(("registers", "dropped_count"), [(0, 1), (0, 8), (3, 2)])
def test_rotary_attention_rejects_dropped_tokens(registers, dropped_count):
    net = build_vit(rotary=True, registers=registers)
    tokens = net.embed(torch.randn(2, 3, 16, 16))[:, :-dropped_count]
    with pytest.raises(InputError, match=f"requires all {17 + registers} tokens.*--model.rotary false"):
        net.encode(tokens, net.blocks)


@pytest.mark.parametrize("use_cpu_kernels", [False, True])
def test_gradient_checkpointing_gives_identical_gradients_with_dropout(use_cpu_kernels):
    gradients = []
    for grad_checkpointing in (False, True):
        net = build_vit(dropout=0.2, drop_path=0.3, grad_checkpointing=grad_checkpointing)
        if use_cpu_kernels:
            apply_cpu_kernels(net)
        gradients.append(compute_logits_and_gradients(net, torch.randn(5, 3, 16, 16))[1])
    torch.testing.assert_close(*gradients, rtol=0, atol=0)


def test_default_parameter_count():
    assert sum(parameter.numel() for parameter in ViT(10, 32).parameters()) == 4_771_082


@pytest.mark.parametrize("use_cpu_kernels", [False, True])
@pytest.mark.parametrize("setting", ["dropout", "drop_path"])
def test_dropout_and_drop_path_apply_only_in_training(setting, use_cpu_kernels):
    net = build_vit(**{setting: 0.5})
    if use_cpu_kernels:
        apply_cpu_kernels(net)
    images = torch.randn(8, 3, 16, 16)
    assert not torch.equal(net(images), net(images))
    assert torch.equal(net.eval()(images), build_vit().eval()(images))


def test_stochastic_depth_drops_entire_images_and_preserves_the_mean():
    torch.manual_seed(0)
    output = Residual(4, 0.0, 0.25, None)(torch.zeros(4000, 3, 4), torch.ones(4000, 3, 4)).flatten(1)
    assert (output == output[:, :1]).all()
    assert (output == 0).float().mean() == pytest.approx(0.25, abs=0.03)
    assert output.mean() == pytest.approx(1, abs=0.04)


def test_a_grid_of_four_tokens_warns():
    with pytest.warns(UserWarning, match="only 4 tokens"):
        ViT(10, 32, patch_size=16, depth=1)
