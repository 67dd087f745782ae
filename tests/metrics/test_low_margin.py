import pytest
import torch
from lightning import Trainer
from torch import nn

from lit_vision import ImageData, TimmClassifier
from lit_vision.metrics.low_margin import LowMarginRecompute
from lit_vision.modules.evaluation import evaluate_model
from lit_vision.modules.task import Task


@pytest.mark.parametrize("class_count", [2, 5, 6, 100])
@pytest.mark.parametrize("rounding_error", [0.01, 0.3, 30])
def test_predictions_match_fp32_for_any_rounding_error(class_count, rounding_error):
    torch.manual_seed(0)
    fp32_logits = 3 * torch.randn(2000, class_count)
    labels = torch.randint(class_count, (2000,))
    recomputed_rows = []

    def model(rows):
        if torch.is_autocast_enabled("cpu"):
            return rows + rounding_error * torch.randn_like(rows)
        recomputed_rows.extend(rows)
        return rows

    recompute = LowMarginRecompute()
    batches = zip(fp32_logits.split(8), labels.split(8), strict=True)
    with torch.autocast("cpu"):
        logits = torch.cat([recompute.compute_logits(model, *batch) for batch in batches])
    task = Task(class_count, 0.0, None)
    actual = evaluate_model(nn.Identity(), task, [(logits, labels)])
    expected = evaluate_model(nn.Identity(), task, [(fp32_logits, labels)])
    assert torch.equal(actual.predictions, expected.predictions)
    for name in expected.metrics.keys() - {"loss", "calibrated_loss", "auroc", "average_precision"}:
        assert actual.metrics[name] == expected.metrics[name]
    assert rounding_error > 0.01 or actual.metrics["auroc"] == pytest.approx(
        expected.metrics["auroc"], abs=1e-3
    )
    assert rounding_error > 0.01 or len(recomputed_rows) < 400


def test_bf16_evaluation_matches_fp32_and_restores_fused_attention(tiny_data):
    torch.manual_seed(0)
    data = ImageData(tiny_data, image_size=32, batch_size=4)
    model = TimmClassifier.for_data(data, name="test_vit", pretrained=False)
    results = []
    for precision in ("bf16-mixed", "32-true"):
        Trainer(precision=precision, logger=False, enable_progress_bar=False).test(model, data, verbose=False)
        results.append(model.results["test"])
    assert torch.equal(results[0].predictions, results[1].predictions)
    assert results[0].metrics == pytest.approx(results[1].metrics, abs=1e-2)
    for use_bf16 in (True, False):
        with torch.autocast("cpu", enabled=use_bf16):
            model(torch.zeros(1, 3, 32, 32))
        assert model.net.blocks[0].attn.fused_attn != use_bf16
