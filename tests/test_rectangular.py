"""Input whose height and width differ, from preprocessing to export."""

import io
import json
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision.transforms.v2.functional as kernels
from PIL import Image
from safetensors.torch import save_file
from timm.models import PretrainedCfg

import lit_vision
from lit_vision import Augment, Classifier, Mix, NetClassifier, TimmClassifier, ViTClassifier
from lit_vision.checkpoint.transfer import resize_position_embeddings
from lit_vision.data.preprocess import Preprocess
from lit_vision.data.trivial_augment import OPERATIONS
from lit_vision.inference.export import export_timm
from lit_vision.inference.saliency import compute_saliency_maps
from lit_vision.modules.timm_preprocess import to_data_config, to_preprocess
from lit_vision.nets.rotary import Rotary
from lit_vision.nets.vit import ViT
from lit_vision.support.errors import InputError
from lit_vision.support.outputs import OutputWriter
from tests.processes import FAULT_INJECTOR_ARGS, run_process
from tests.samples import (
    COLORS,
    encode_image,
    generate_image,
    generate_photo,
    have_same_weights,
    read_checkpoint,
    write_image,
)

SIZE_ARGS = ["--data.image_size", "[8, 24]"]
AUGMENT_ARGS = [
    *("--data.augment", "{crop_padding: 1, flip: true, rotate90: true, trivial: true, erase: 0.5}"),
    *("--data.mix", "{mixup: 0.2, cutmix: 1}"),
]
TINY_SWIN = {"patch_size": 2, "window_size": 4, "embed_dim": 8, "depths": [1, 1], "num_heads": [1, 1]}


@pytest.fixture(autouse=True)
def set_seed():
    torch.manual_seed(0)


def generate_images(count, height, width):
    return torch.randint(1, 256, (count, 3, height, width), dtype=torch.uint8)


def interpolate_positions(positions, source_grid, target_grid):
    """Resize the patch positions that follow one class token."""
    grid = positions[:, 1:].unflatten(1, source_grid).permute(0, 3, 1, 2)
    resized = F.interpolate(grid, target_grid, mode="bicubic", antialias=True)
    return torch.cat([positions[:, :1], resized.flatten(2).mT], dim=1)


def test_equal_sizes_compare_equal_and_a_square_is_stored_as_an_integer():
    assert Preprocess([8, 8]).size == 8
    assert Preprocess([8, 24]) == Preprocess((8, 24))


@pytest.mark.parametrize("size", [[8], [8, 8, 3], [0, 8], [8.5, 8], "8x8"])
def test_malformed_size_is_rejected(size):
    with pytest.raises(InputError, match="image_size must be"):
        Preprocess(size)


@pytest.mark.parametrize(
    ("size", "expected_bounds"), [((20, 80), [0, 199, 25, 74]), ((50, 25), [75, 124, 0, 99])]
)
def test_crops_have_the_aspect_ratio_of_the_input(size, expected_bounds):
    columns, rows = np.meshgrid(np.arange(200), np.arange(100))
    image = Image.fromarray(np.dstack([columns, rows, rows]).astype(np.uint8))
    preprocess = Preprocess(size)
    center_crop = preprocess(io.BytesIO(encode_image(image)))
    bounds = [int(bound) for channel in center_crop[:2] for bound in (channel.min(), channel.max())]
    assert bounds == pytest.approx(expected_bounds, abs=1)
    for seed in range(20):
        crop = preprocess.random_resized_crop(image, 0.3, seed)
        assert crop.shape == (3, *size)
        stretch = (np.ptp(crop[0]) / (size[1] - 1)) / (np.ptp(crop[1]) / (size[0] - 1))
        assert 0.7 < stretch < 1 / 0.7


@pytest.mark.parametrize("crop_mode", ["squash", "border"])
@pytest.mark.parametrize("source_size", [(160, 121), (250, 31)])
def test_stretching_and_padding_equal_timm_transform(crop_mode, source_size):
    data_config = {"input_size": (3, 32, 96), "crop_mode": crop_mode, "crop_pct": 0.9}
    preprocess = to_preprocess(PretrainedCfg(**data_config))
    image = generate_photo(0, 0, source_size)
    expected = timm.data.create_transform(**to_data_config(preprocess), normalize=False)(image).numpy()
    np.testing.assert_array_equal(preprocess(io.BytesIO(encode_image(image))), expected)


def test_rotate90_gives_half_turns():
    image = generate_images(1, 4, 12)
    rotated = Augment(rotate90=True)(image.repeat(50, 1, 1, 1))
    assert torch.equal(rotated.unique(dim=0), torch.cat([image, image.flip(-2, -1)]).unique(dim=0))


def test_padded_crop_produces_exactly_the_valid_shifts():
    image = generate_images(1, 4, 12)
    padded = kernels.pad(image, [1])
    shifts = torch.cat([padded[..., y : y + 4, x : x + 12] for y in range(3) for x in range(3)])
    assert torch.equal(
        Augment(crop_padding=1)(image.repeat(200, 1, 1, 1)).unique(dim=0), shifts.unique(dim=0)
    )


def test_rotation_preserves_angles_as_torchvision_does():
    image = generate_images(1, 8, 24)
    assert torch.equal(
        OPERATIONS["rotate"](image, torch.full((1, 1, 1, 1), 2 / 3)), kernels.rotate(image, 90)
    )


@pytest.mark.parametrize("shape", [(8, 24), (24, 8)])
def test_cutmix_and_erasing_reach_the_entire_image(shape):
    labels = torch.arange(600) % 2
    images = (255 * labels).to(torch.uint8).view(-1, 1, 1, 1).expand(-1, 3, *shape)
    mixed, targets = Mix(cutmix=1)(images, F.one_hot(labels).float())
    torch.testing.assert_close(targets[:, 1], mixed.mean((1, 2, 3)) / 255)
    pasted_fractions = (mixed != images).float().mean((0, 1))
    torch.testing.assert_close(pasted_fractions, pasted_fractions.flip(0, 1), atol=0.2, rtol=0)
    assert (Augment(erase=1)(images) != images).any(dim=(0, 1)).all()


def test_rotary_positions_are_those_of_the_top_rows_of_a_square_grid():
    vectors = torch.randn(1, 2, 36, 8)
    torch.testing.assert_close(Rotary(8, (2, 6))(vectors[:, :, :12]), Rotary(8, 6)(vectors)[:, :, :12])


def test_vit_names_the_edge_that_is_not_a_multiple_of_the_patch():
    with pytest.raises(InputError, match="image_size 30 is not a multiple of patch_size 4"):
        ViT(3, (8, 30))


@pytest.mark.parametrize(
    ("source_grid", "target_grid"), [((4, 4), (2, 6)), ((4, 4), (2, 8)), ((2, 8), (4, 4)), ((2, 6), (6, 2))]
)
def test_positions_are_interpolated_also_if_their_count_is_unchanged(source_grid, target_grid):
    source = ViT(3, source_grid, patch_size=1, width=4, depth=1, heads=1)
    target = ViT(3, target_grid, patch_size=1, width=4, depth=1, heads=1)
    actual = resize_position_embeddings(source.state_dict(), target, source_grid, target_grid, source)[
        "positions"
    ]
    torch.testing.assert_close(actual, interpolate_positions(source.positions, source_grid, target_grid))


@pytest.mark.parametrize("grid", [(4, 12), (5, 20)])  # the second has the 100 patches of the weights
@pytest.mark.parametrize("from_hub", [False, True])
def test_timm_positions_are_interpolated_from_square_weights(hub, grid, from_hub):
    source = timm.create_model("test_vit")
    path = hub / "timm/test_vit.r160_in1k/resolve/main/model.safetensors"
    path.parent.mkdir(parents=True)
    save_file(source.state_dict(), path)
    preprocess = Preprocess((16 * grid[0], 16 * grid[1]))
    model = TimmClassifier(COLORS, preprocess, "test_vit", weights=None if from_hub else str(path))
    torch.testing.assert_close(model.net.pos_embed, interpolate_positions(source.pos_embed, (10, 10), grid))


def test_rectangular_timm_export_reloads_unchanged_with_the_patch_count_of_square_weights():
    source = TimmClassifier(COLORS, Preprocess((80, 320)), "test_vit", pretrained=False).eval()
    export_timm(source, "none", Path("exported"), OutputWriter("export", overwrite=False))
    reloaded = TimmClassifier(COLORS, Preprocess((80, 320)), "local-dir:exported")
    assert torch.equal(reloaded.net.pos_embed, source.net.pos_embed)


@pytest.mark.parametrize("is_tall", [False, True])
@pytest.mark.parametrize(
    ("model_class", "settings", "grid"),
    [
        (ViTClassifier, {"patch_size": 16, "width": 8, "depth": 1, "heads": 1, "registers": 2}, (4, 12)),
        (NetClassifier, {"net": "lit_vision.nets.cnn.CNN", "net_args": {"widths": [8, 8, 8]}}, (7, 23)),
        (TimmClassifier, {"name": "test_vit", "pretrained": False}, (4, 12)),
        (TimmClassifier, {"name": "test_resnet", "pretrained": False}, (2, 6)),
        (TimmClassifier, {"name": "test_convnext", "pretrained": False}, (2, 6)),
        (TimmClassifier, {"pretrained": False, "timm_args": TINY_SWIN}, (16, 48)),
    ],
)
def test_saliency_maps_have_the_grid_of_the_network(model_class, settings, grid, is_tall):
    shape = (192, 64) if is_tall else (64, 192)
    model = model_class(COLORS, Preprocess(shape), **settings).eval()
    for parameter in model.head.parameters():
        torch.nn.init.normal_(parameter)
    for gradcam in (False, True):
        maps = compute_saliency_maps(model, generate_images(1, *shape), gradcam)[1]
        assert {saliency.shape[1:] for saliency in maps.values()} == {grid[::-1] if is_tall else grid}


def test_fit_from_square_weights_and_teacher_then_predict_and_explain(cli, tiny_run_args, finished_run):
    start_args = ["--init_from", finished_run, "--model.teacher", finished_run, "--trainer.max_epochs", 1]
    result = cli("fit", *tiny_run_args, *SIZE_ARGS, *AUGMENT_ARGS, *start_args, "--run_dir", "run")
    assert "stretched to the teacher's 8 px" in result.out + result.err
    assert "classes; 8 x 24 px" in result.out
    assert "at 8 x 24 px" in Path("run/report.html").read_text(encoding="utf-8")
    assert read_checkpoint("run")["state_dict"]["net.positions"].shape[1] == 1 + 4 * 12
    assert "(21 images)" in cli("test", "--ckpt_path", "run").out
    write_image(Path("in/x.png"), generate_image(0, 0))
    assert lit_vision.load("run").predict(["in/x.png"])[0].label in COLORS
    cli("explain", "--ckpt_path", "run", "--input", "in", "--output", "out")
    assert Image.open("out/x.png.rollout.png").size == (240, 80)


@pytest.mark.slow
def test_two_ranks_resume_exactly_and_export_to_onnx(cli, tiny_run_args):
    model_args = [
        *("--model.rotary", True, "--model.pool", "mean"),
        *("--model.mlp", "lit_vision.nets.local.ConvMlp", "--data.augment.crop_scale", 0.5),
    ]
    command = ["fit", *tiny_run_args, *SIZE_ARGS, *AUGMENT_ARGS, *model_args, *FAULT_INJECTOR_ARGS]
    command += ["--trainer.devices", 2, "--trainer.max_epochs", 2]
    run_process(*command, "--run_dir", "reference")
    run_process(*command, "--run_dir", "resumed", step=6, signals=["SIGTERM"], status=143)
    run_process(*command, "--run_dir", "resumed")
    assert have_same_weights("reference", "resumed")

    import onnxruntime

    cli("export", "--ckpt_path", "resumed", "--output", "model.onnx")
    session = onnxruntime.InferenceSession("model.onnx")
    assert session.get_inputs()[0].shape[1:] == [3, 8, 24]
    assert json.loads(session.get_modelmeta().custom_metadata_map["preprocess"])["size"] == [8, 24]


@pytest.mark.slow
def test_swin_with_rectangular_windows_exports_to_timm_and_transfers(cli, tiny_data):
    common_args = ["--data.source", tiny_data, "--trainer.max_epochs", 1, "--model.lr", 1e-12]
    timm_args = ["--model", "TimmClassifier", "--model.probe", False]
    swin_args = [*timm_args, "--model.pretrained", False, "--model.timm_args", json.dumps(TINY_SWIN)]
    cli("fit", *swin_args, *common_args, *SIZE_ARGS, "--run_dir", "wide")
    cli("export", "--ckpt_path", "wide", "--format", "timm", "--output", "exported")
    assert timm.create_model("local-dir:exported").pretrained_cfg["input_size"] == (3, 8, 24)

    directory_args = ["fit", *timm_args, "--model.name", "local-dir:exported", *common_args]
    cli(*directory_args, "--run_dir", "reloaded")
    assert Classifier.restore("reloaded").preprocess.size == (8, 24)
    assert "--init_from" in cli(*directory_args, "--data.image_size", 16, status=2).err

    cli("fit", "--init_from", "wide", *common_args, "--data.image_size", "[24, 8]", "--run_dir", "tall")
    name = "net.layers.1.blocks.0.attn.relative_position_bias_table"
    wide_table = read_checkpoint("wide")["state_dict"][name].view(3, 7)  # for windows of 2 x 4
    tall_table = read_checkpoint("tall")["state_dict"][name].view(7, 3)
    torch.testing.assert_close(tall_table[2:5], wide_table[:, 2:5], atol=1e-4, rtol=0)  # the shared offsets
