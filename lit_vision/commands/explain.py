"""`explain`: writes saliency maps as PNG files."""

from collections.abc import Sequence
from pathlib import Path

from PIL.PngImagePlugin import PngInfo
from torch import Tensor

from lit_vision.data.index import match_class_names
from lit_vision.data.multilabel import format_label
from lit_vision.data.readers.file_index import find_image_paths
from lit_vision.inference.predictor import load_predictor
from lit_vision.inference.saliency import (
    compute_attention_maps,
    compute_class_gradcams,
    compute_gradcam,
    render_overlay,
    resolve_layer_index,
)
from lit_vision.modules.classifier import Classifier
from lit_vision.support.console import log_info
from lit_vision.support.errors import format_list, format_suggestion, require
from lit_vision.support.files import sanitize_filename
from lit_vision.support.outputs import OutputWriter

BATCH_SIZE = 8  # small, because Grad-CAM keeps every activation in memory


def explain(
    ckpt_path: Path,
    input: Path,
    output: Path = Path("heat_maps"),
    gradcam: bool = False,
    device: str | None = None,
    overwrite: bool = False,
    trust: Sequence[str] = (),
    layer: int | None = None,
    head: int | None = None,
    target_class: str | None = None,
) -> None:
    """Overlay saliency maps on the preprocessed images, as OUTPUT/IMAGE.METHOD.png.

    Args:
        ckpt_path: A checkpoint, or a run directory for its best checkpoint.
        input: An image file, or a directory to search recursively.
        output: The output directory.
        gradcam: Use Grad-CAM instead of attention maps for a ViT.
        device: The torch device, such as cpu or cuda:1. The default is the GPU if one is available.
        overwrite: Replace an output file that was edited or that this command did not write.
        layer: The block of a ViT, or the stage of another timm network, from 0; -1 is the last.
        head: One attention head, from 0, instead of the mean over all heads.
        target_class: Compute Grad-CAM for the class with this name instead of the predicted one.
    """
    image_paths = find_image_paths(input)
    input_directory = input if input.is_dir() else input.parent
    require(
        not (input.is_dir() and output.resolve().is_relative_to(input.resolve())),
        f"--output {output} is inside --input, where the maps would be read as data; choose another",
    )
    png_info = PngInfo()
    png_info.add_text("Software", "lit_vision explain")
    predictor = load_predictor(ckpt_path, device, trust)
    writer = OutputWriter("explain", overwrite)
    model = predictor.model
    if layer is not None:
        layer = resolve_layer_index(model.net, layer)
    class_index = None if target_class is None else _find_class_index(target_class, model.classes)
    predictor.batch_size = 1 if model.task.saliency_per_label else BATCH_SIZE
    read_errors = []
    for samples, images in predictor.iterate_batches(image_paths, "Explaining"):
        logits, maps_by_suffix = _compute_maps_by_suffix(model, images, gradcam, layer, head, class_index)
        labels, confidences = model.task.predict_labels(model.task.compute_probabilities(logits))
        for row, sample in enumerate(samples):
            if sample.error:
                read_errors.append(f"{sample.path}: {sample.error}")
                continue
            relative_path = Path(sample.path or "").relative_to(input_directory)
            for suffix, maps in maps_by_suffix.items():
                overlay = render_overlay(sample.array, maps[row])
                with writer.open_file(output / f"{relative_path}.{suffix}.png") as file:
                    overlay.save(file, "PNG", compress_level=1, pnginfo=png_info)
            label = format_label(labels[row], model.classes) or "no label"
            log_info(f"{relative_path}: {label} ({confidences[row]:.1%})")
    methods = dict.fromkeys(suffix.rpartition(".")[2] for suffix in maps_by_suffix)
    log_info(f"{' and '.join(methods)} maps in {output}", topic="Written")
    require(not read_errors, "these images cannot be read:\n  " + format_list(read_errors, 50, "\n  "))


def _find_class_index(name: str, classes: list[str]) -> int:
    matches = match_class_names([name], classes)
    hint = format_suggestion(name, classes) or f"; it has {format_list(classes)}"
    require(matches, f"--target_class {name!r} is not a class of the model{hint}")
    return classes.index(matches[name])


def _compute_maps_by_suffix(
    model: Classifier,
    images: Tensor,
    gradcam: bool,
    layer: int | None,
    head: int | None,
    class_index: int | None,
) -> tuple[Tensor, dict[str, Tensor]]:
    """Return the logits, and the saliency maps by file name suffix, which ends with the method.

    Attention does not depend on a class, so a class selects Grad-CAM. A head always selects attention.
    """
    layer_prefix = "" if layer is None else f"layer{layer}."
    head_prefix = "" if head is None else f"head{head}."
    needs_gradcam = gradcam or class_index is not None or model.task.saliency_per_label
    maps_by_suffix = {}
    if head is not None or not needs_gradcam:
        attention_result = compute_attention_maps(model, images, layer, head)
        require(
            attention_result or head is None,
            f"--head requires a ViT with standard attention, which {model.describe()} is not; remove --head",
        )
        if attention_result:
            logits, maps_by_method = attention_result
            maps_by_suffix = {
                layer_prefix + head_prefix + name: maps for name, maps in maps_by_method.items()
            }
    if needs_gradcam or not maps_by_suffix:
        logits, gradcams = _compute_gradcams_by_suffix(model, images, layer, class_index)
        maps_by_suffix |= {layer_prefix + suffix: maps for suffix, maps in gradcams.items()}
    return logits, maps_by_suffix


def _compute_gradcams_by_suffix(
    model: Classifier, images: Tensor, layer: int | None, class_index: int | None
) -> tuple[Tensor, dict[str, Tensor]]:
    if class_index is None and model.task.saliency_per_label:
        logits, maps_by_class = compute_class_gradcams(model, images, layer)
    else:
        logits, maps = compute_gradcam(model, images, class_index, layer)
        if class_index is None:
            return logits, {"gradcam": maps}
        maps_by_class = {class_index: maps}
    return logits, {
        f"{index}_{sanitize_filename(model.classes[index])}.gradcam": maps
        for index, maps in maps_by_class.items()
    }
