"""Conversion between timm's data config and `Preprocess`."""

from typing import Any

from timm.models import PretrainedCfg

from lit_vision.data.preprocess import BLACK, Preprocess, Resize, to_color

CROP_MODES: dict[Resize, str] = {"crop": "center", "stretch": "squash", "pad": "border"}
RESIZE_MODES = {crop_mode: resize for resize, crop_mode in CROP_MODES.items()}


def to_preprocess(pretrained_config: PretrainedCfg) -> Preprocess:
    """Return the equivalent of timm's evaluation transform for these weights."""
    resize = RESIZE_MODES.get(pretrained_config.crop_mode, "crop")
    mean: Any = tuple(pretrained_config.mean)
    std: Any = tuple(pretrained_config.std)
    return Preprocess(
        size=pretrained_config.input_size[1:],
        resize=resize,
        crop_fraction=min(1.0, pretrained_config.crop_pct),
        interpolation=pretrained_config.interpolation,
        mean=mean,
        std=std,
        always_crop=resize != "crop",
        pad_color=to_color(mean) if resize == "pad" else BLACK,
    )


def to_data_config(preprocess: Preprocess) -> dict[str, Any]:
    """Return the `pretrained_cfg` entries for `preprocess`. timm always pads with the mean color."""
    is_cropped = preprocess.resize == "crop" or preprocess.always_crop
    return {
        "input_size": [3, *preprocess.shape],
        "crop_mode": CROP_MODES[preprocess.resize],
        "crop_pct": preprocess.crop_fraction if is_cropped else 1.0,
        "interpolation": preprocess.interpolation,
        "mean": preprocess.mean,
        "std": preprocess.std,
    }
