"""`predict`: writes one CSV row for each image."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from lit_vision.data.readers.file_index import find_image_paths
from lit_vision.inference.ensemble import Ensemble, load
from lit_vision.inference.predictor import Prediction
from lit_vision.metrics.operating_point import print_operating_point
from lit_vision.support.console import log_info, log_warning
from lit_vision.support.errors import format_list, require, require_range
from lit_vision.support.outputs import OutputWriter, escape_csv_path


def predict(
    ckpt_path: Path | list[Path],
    input: Path,
    output: Path = Path("predictions.csv"),
    top_k: int = 3,
    flip: bool = False,
    probabilities: bool = False,
    min_confidence: float | None = None,
    reject_ood: bool = False,
    batch_size: int | None = None,
    device: str | None = None,
    overwrite: bool = False,
    trust: Sequence[str] = (),
) -> None:
    """Predict the label of an image, or of every image in a directory.

    Args:
        ckpt_path: A checkpoint, or a run directory; several, or a crossval directory, form an ensemble.
        input: An image file, or a directory to search recursively.
        output: The CSV file to write.
        top_k: The number of classes to list, by descending probability.
        flip: Average the probabilities of each image and its horizontal flip.
        probabilities: Add a column for the probability of each class.
        min_confidence: Add a `status` column, which is `unsure` below this confidence and otherwise `ok`.
        reject_ood: Add `ood_score`, and the `status` `out_of_distribution` if that is above 0.
        batch_size: The number of images per batch. The default depends on the image size.
        device: The torch device, such as cpu or cuda:1. The default is the GPU if one is available.
        overwrite: Replace an output file that was edited or that this command did not write.
    """
    require_range(1, top_k=top_k, batch_size=batch_size)
    require_range(0, 1, min_confidence=min_confidence)
    image_paths = find_image_paths(input)
    predictor = load(ckpt_path, device, trust)
    writer = OutputWriter("predict", overwrite, predictor.data_sources)
    writer.require_replaceable(output)
    if isinstance(predictor, Ensemble):
        log_info(format_list(member.name for member in predictor.members), topic="Ensemble")
    predictor.batch_size = batch_size or predictor.batch_size
    task_columns = predictor.task.get_prediction_columns(top_k)
    probability_columns = [f"p({name})" for name in predictor.classes] if probabilities else []
    ood_columns = ["ood_score"] if reject_ood else []
    prediction_columns = ["path", *task_columns, *probability_columns, *ood_columns]
    status_columns = ["status"] if reject_ood or min_confidence is not None else []
    label_counts: Counter[str] = Counter()
    status_counts: Counter[str] = Counter()

    def generate_rows() -> Iterator[list[object]]:
        for prediction in predictor.stream(image_paths, top_k, flip, reject_ood):
            status = _get_status(prediction, min_confidence or 0)
            status_counts[status] += 1
            if not (prediction.error or prediction.is_ood):
                label_counts.update(prediction.labels or ["with no label"])
            fields = _build_fields(prediction, len(task_columns), probabilities)
            fields += [""] * (len(prediction_columns) - len(fields))
            if status_columns:
                fields.append(status)
            yield [*fields, prediction.error or ""]

    writer.write_csv(output, [*prediction_columns, *status_columns, "error"], generate_rows())
    image_count = status_counts.total()
    label_summary = format_list(f"{count:,} {label}" for label, count in label_counts.most_common())
    log_info(label_summary or "nothing", topic="Predicted")
    print_operating_point(predictor.task.get_decision_parameters(), "--flip" if flip else "")
    if reject_ood:
        rejected_count = status_counts["out_of_distribution"]
        log_info(f"{rejected_count:,} of {image_count:,}, as out of distribution", topic="Rejected")
    if min_confidence is not None:
        log_info(f"{status_counts['unsure']:,} of {image_count:,}, below {min_confidence:g}", topic="Unsure")
        if not predictor.is_calibrated:
            log_warning("this model is not calibrated, so its confidence may differ from its accuracy")
    log_info(str(output), topic="Written")
    unreadable_count = status_counts[""]
    require(
        not unreadable_count,
        f"{unreadable_count:,} of {image_count:,} images cannot be read; see `error` in {output}",
    )


def _get_status(prediction: Prediction, min_confidence: float) -> str:
    """Return the value of the `status` column, which is empty for an unreadable image."""
    if prediction.error:
        return ""
    if prediction.is_ood:
        return "out_of_distribution"
    return "ok" if prediction.confidence >= min_confidence else "unsure"


def _build_fields(prediction: Prediction, task_column_count: int, has_probabilities: bool) -> list[object]:
    fields: list[object] = [escape_csv_path(prediction.path or "")]
    if not prediction.error:
        fields += [prediction.label, round(prediction.confidence, 6)]
    rank_count = task_column_count // 2  # each rank has a label and a confidence
    # Under a threshold, the predicted class need not be the most probable one.
    other_classes = [item for item in prediction.top.items() if item[0] != prediction.label]
    for label, probability in other_classes[: rank_count - 1]:
        fields += [label, round(probability, 6)]
    if has_probabilities and prediction.probabilities is not None:
        fields += prediction.probabilities.astype(float).round(8).tolist()
    if prediction.ood_score is not None:
        fields.append(round(prediction.ood_score, 6))
    return fields
