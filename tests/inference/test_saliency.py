from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image

from lit_vision import Classifier, TimmClassifier, ViTClassifier
from lit_vision.data.preprocess import Preprocess
from lit_vision.data.readers import shapes
from lit_vision.inference.saliency import (
    compute_attention_maps,
    compute_gradcam,
    compute_saliency_maps,
    render_overlay,
)
from lit_vision.support.errors import InputError
from lit_vision.support.output_manifest import MANIFEST_NAME
from tests.samples import COLORS, generate_image, write_image

IMAGES = torch.randint(256, (2, 3, 32, 32), generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("pool", ["token", "avg"])
def test_attention_and_rollout_match_a_reference_computed_from_timm_attention(pool):
    arguments = {"depth": 3, "patch_size": 8, "global_pool": pool}
    model = TimmClassifier(COLORS, Preprocess(32), "test_vit", pretrained=False, timm_args=arguments).eval()
    for block in model.net.blocks:
        block.attn.qkv.weight.data *= 10  # so that attention is far from uniform
    maps = compute_saliency_maps(model, IMAGES)[1]

    for block in model.net.blocks:
        block.attn.fused_attn = False
    with torch.no_grad():
        attentions = timm.utils.AttentionExtract(model.net, ["*attn_drop"], method="hook")(
            model.normalise(IMAGES)
        )
    layers = [layer.mean(1) for layer in attentions.values()]
    rollout = torch.eye(17)
    for layer in layers:
        rollout = (layer + torch.eye(17)) / 2 @ rollout
    for name, matrix in [("attention", layers[-1]), ("rollout", rollout)]:
        expected = matrix[:, 0] if pool == "token" else matrix[:, 1:].mean(1)
        torch.testing.assert_close(maps[name], expected[:, 1:].view(2, 4, 4))


def test_layer_and_head_select_timm_attention():
    arguments = {"depth": 3, "patch_size": 8}
    model = TimmClassifier(COLORS, Preprocess(32), "test_vit", pretrained=False, timm_args=arguments).eval()
    for block in model.net.blocks:
        block.attn.qkv.weight.data *= 10
    head_maps = compute_attention_maps(model, IMAGES, layer=-2, head=1)[1]
    layer_maps = compute_attention_maps(model, IMAGES, layer=1)[1]

    for block in model.net.blocks:
        block.attn.fused_attn = False
    extractor = timm.utils.AttentionExtract(model.net, ["*attn_drop"], method="hook")
    first, second, _ = extractor(model.normalise(IMAGES)).values()
    rollout = (second.mean(1) + torch.eye(17)) @ (first.mean(1) + torch.eye(17)) / 4
    torch.testing.assert_close(head_maps, {"attention": second[:, 1, 0, 1:].view(2, 4, 4)})
    torch.testing.assert_close(layer_maps["attention"], second.mean(1)[:, 0, 1:].view(2, 4, 4))
    torch.testing.assert_close(layer_maps["rollout"], rollout[:, 0, 1:].view(2, 4, 4))


def test_gradcam_of_a_stage_and_class_matches_autograd():
    model = TimmClassifier(COLORS, Preprocess(32), "test_resnet", pretrained=False).eval()
    model.head.weight.data.abs_()  # so that the ReLU does not zero the map
    features, stages = model.net.forward_intermediates(model.normalise(IMAGES))
    (gradient,) = torch.autograd.grad(model.net.forward_head(features)[:, 2].sum(), stages[2])
    actual = compute_gradcam(model, IMAGES, class_index=2, layer=2)[1]
    assert actual.any()
    torch.testing.assert_close(actual, (stages[2] * gradient).sum(1).relu())
    with pytest.raises(InputError, match="out of range for 5 stages"):
        compute_gradcam(model, IMAGES, layer=5)


@pytest.mark.parametrize(
    ("flags", "expected_suffixes"),
    [
        (["--layer", -2], ["layer0.attention", "layer0.rollout"]),
        (["--target_class", "blue"], ["2_blue.gradcam"]),
        (
            ["--layer", 1, "--head", 0, "--target_class", "blue"],
            ["layer1.2_blue.gradcam", "layer1.head0.attention"],
        ),
    ],
)
def test_explain_names_each_file_after_its_layer_head_and_class(cli, finished_run, flags, expected_suffixes):
    write_image(Path("x.png"), generate_image(0, 0))
    cli("explain", "--ckpt_path", finished_run, "--input", "x.png", "--output", "out", *flags)
    names = sorted(path.name for path in Path("out").glob("*.png"))
    assert names == [f"x.png.{suffix}.png" for suffix in expected_suffixes]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--layer", 2], "use 0 to 1"),
        (["--head", 2], "out of range for 2 heads"),
        (["--target_class", "redd"], "did you mean red"),
    ],
)
def test_explain_rejects_an_unknown_layer_head_or_class(cli, finished_run, flags, message):
    write_image(Path("x.png"), generate_image(0, 0))
    arguments = ["--ckpt_path", finished_run, "--input", "x.png", "--output", "out", *flags]
    assert message in cli("explain", *arguments, status=2).err
    assert not Path("out").exists()


def test_gradcam_on_a_resnet_is_its_class_activation_map():
    model = (
        TimmClassifier(COLORS, Preprocess(96), "test_resnet", pretrained=False).eval().requires_grad_(False)
    )
    images = IMAGES.repeat(1, 1, 3, 3)
    logits, maps = compute_saliency_maps(model, images)
    features = model.net.forward_features(model.normalise(images))
    weights = model.head.weight[logits.argmax(1)]
    torch.testing.assert_close(maps["gradcam"], torch.einsum("bchw,bc->bhw", features, weights).relu() / 9)


@pytest.mark.parametrize(
    ("build_model", "grid_size"),
    [
        (lambda: TimmClassifier(COLORS, Preprocess(64), pretrained=False, grad_checkpointing=True), 2),
        (lambda: TimmClassifier(COLORS, Preprocess(64), "test_vit", pretrained=False), 4),
        (lambda: ViTClassifier(COLORS, Preprocess(64), patch_size=8, width=16, depth=2, heads=2), 8),
    ],
)
def test_gradcam_uses_the_last_feature_map_with_a_gradient(build_model, grid_size):
    torch.manual_seed(0)
    saliency = compute_saliency_maps(build_model().eval(), IMAGES.repeat(1, 1, 2, 2), gradcam=True)[1][
        "gradcam"
    ]
    assert saliency.shape == (2, grid_size, grid_size)
    assert saliency.any()


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--model.pool", "class"]])
def test_saliency_is_concentrated_on_the_object(cli, flags):
    cli("fit", "--config", "demo", "--trainer.max_epochs", 3, *flags, "--run_dir", "run")
    model = Classifier.restore("run")
    scenes = [shapes.generate_scene("test", index) for index in range(120)]
    images = torch.tensor(np.stack([scene.pixels for scene in scenes])).permute(0, 3, 1, 2)
    left, top, right, bottom = torch.tensor([scene.box for scene in scenes]).T[:, :, None, None]
    x = torch.arange(32) + 0.5
    y = torch.arange(32)[:, None] + 0.5
    is_in_box = (left <= x) & (x <= right) & (top <= y) & (y <= bottom)
    area_fraction = is_in_box.float().mean()
    for name, saliency in (
        compute_saliency_maps(model, images)[1] | compute_saliency_maps(model, images, gradcam=True)[1]
    ).items():
        saliency = saliency.repeat_interleave(4, 1).repeat_interleave(4, 2)
        saliency_fraction = ((saliency * is_in_box).sum((1, 2)) / saliency.sum((1, 2))).nanmean()
        assert saliency_fraction > 1.5 * area_fraction, name


def test_overlay_aligns_each_map_value_with_its_patch():
    saliency = torch.zeros(4, 4)
    saliency[0, 3] = 1
    intensities = np.asarray(render_overlay(np.zeros((3, 32, 32), np.uint8), saliency).convert("L"))
    assert intensities.shape == (224, 224)
    assert intensities[:56, 168:].min() > intensities[84:].max() == intensities[:, :140].max()


def test_explain_overlays_the_crop_and_continues_after_a_corrupt_file(cli, finished_run):
    wide_image = Image.new("RGB", (120, 40), "white")
    wide_image.paste("black", (28, 0, 92, 40))  # the center crop, plus the support of the resampling filter
    write_image(Path("in/a/x.png"), wide_image)
    write_image(Path("in/a/x.jpg"), generate_image(0, 0))
    Path("in/a/corrupt.png").write_bytes(b"")
    flags = ["--ckpt_path", finished_run, "--input", "in"]
    assert "corrupt.png" in cli("explain", *flags, "--output", "out", status=2).err
    names = [f"x.{suffix}.{method}.png" for suffix in ("jpg", "png") for method in ("attention", "rollout")]
    assert sorted(path.name for path in Path("out/a").iterdir()) == [MANIFEST_NAME, *names]
    assert np.asarray(Image.open("out/a/x.png.rollout.png")).max() <= 0.6 * 255 + 1
    assert "inside --input" in cli("explain", *flags, "--output", "in/maps", status=2).err


@pytest.mark.parametrize("settings", [{"pool": "class"}, {"pool": "mean"}, {"pool": "class", "rotary": True}])
@pytest.mark.parametrize("gradcam", [False, True])
def test_prefix_tokens_are_excluded_from_the_maps(settings, gradcam):
    """Use nine registers, so that the 25 tokens could be mistaken for a 5x5 grid."""
    torch.manual_seed(0)
    model = ViTClassifier(
        COLORS, Preprocess(32), patch_size=8, width=16, depth=2, heads=2, registers=9, **settings
    )
    maps = compute_saliency_maps(model.eval(), IMAGES, gradcam)[1]
    assert {saliency.shape for saliency in maps.values()} == {(2, 4, 4)}
