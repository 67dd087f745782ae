"""Refits the out-of-distribution threshold of a quantized ONNX model, whose features have changed."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from lit_vision.inference.export import ONNX_INPUT_NAME, create_onnx_session
from lit_vision.inference.ood import ONNX_OOD_OUTPUT_NAME
from lit_vision.metrics.ood import fit_ood_threshold
from lit_vision.support.console import log_info, track_progress


def refit_ood_threshold(content: bytes, val_batches: Iterable[Sequence[Tensor]]) -> bytes:
    """Return the serialized model with its score shifted, so that 0 is again the validation threshold."""
    import onnx

    session = create_onnx_session(content)
    scores = [
        float(session.run([ONNX_OOD_OUTPUT_NAME], {ONNX_INPUT_NAME: image[None].numpy()})[0][0])
        for images, _ in track_progress(val_batches, "Scoring", None)
        for image in images  # dynamic quantization shares its scales across a batch
    ]
    offset = fit_ood_threshold(torch.tensor(scores))
    log_info(
        f"refitted on {len(scores):,} validation images, which moves it by {offset:+.2f}",
        topic="OOD threshold",
    )

    onnx_model = onnx.load_from_string(content)
    graph = onnx_model.graph
    (producer,) = [node for node in graph.node if ONNX_OOD_OUTPUT_NAME in node.output]
    producer.output[0] = "unshifted_ood_score"
    graph.initializer.append(onnx.numpy_helper.from_array(np.array(offset, np.float32), "ood_offset"))
    graph.node.append(
        onnx.helper.make_node("Sub", [producer.output[0], "ood_offset"], [ONNX_OOD_OUTPUT_NAME])
    )
    return onnx_model.SerializeToString()
