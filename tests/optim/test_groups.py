from lit_vision.nets.vit import ViT
from lit_vision.optim.groups import build_parameter_groups


def test_weight_decay_applies_only_to_matrices_and_kernels():
    net = ViT(3, 8, patch_size=2, width=8, depth=1, heads=2, layer_scale=0.1)
    decay_by_parameter = {
        parameter: group["weight_decay"]
        for group in build_parameter_groups(net, net, net.head, 1e-3, 0.05, {})
        for parameter in group["params"]
    }
    decayed_names = {name for name, parameter in net.named_parameters() if decay_by_parameter[parameter]}
    layers = ["attention.qkv", "attention.out", "mlp.up", "mlp.out"]
    assert decayed_names == {
        "patches.weight",
        "head.weight",
        *(f"blocks.0.{layer}.weight" for layer in layers),
    }
