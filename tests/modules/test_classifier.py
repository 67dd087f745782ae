import pytest
import torch
from lightning import Trainer

from lit_vision import ImageData, ViTClassifier
from tests.trainers import SMALL_VIT


def test_plain_trainer_checkpoint_loads_in_python_and_on_the_command_line(tiny_data, cli):
    torch.manual_seed(0)
    data = ImageData(str(tiny_data), batch_size=12)
    model = ViTClassifier.for_data(data, lr=1e-2, **SMALL_VIT)
    trainer = Trainer(max_epochs=4, enable_progress_bar=False)
    trainer.fit(model, data)
    assert trainer.test(model, data, verbose=False)[0]["test/acc"] == 1

    path = trainer.checkpoint_callback.best_model_path
    restored_model = ViTClassifier.load_from_checkpoint(path, weights_only=True)
    images = torch.randint(256, (2, 3, 8, 8))
    assert torch.equal(restored_model.eval()(images), model.eval()(images))
    assert "accuracy 100.00%" in cli("test", "--ckpt_path", path, "--data.source", tiny_data).out


def test_forward_normalizes_with_mean_and_std():
    model = ViTClassifier(
        ["a", "b"], {"size": 8, "mean": (0.2, 0.4, 0.6), "std": (0.1, 0.2, 0.4)}, **SMALL_VIT
    )
    model.net = torch.nn.Identity()
    white_image = torch.full((1, 3, 8, 8), 255, dtype=torch.uint8)
    assert model(white_image)[0, :, 0, 0].tolist() == pytest.approx([8, 3, 1])


def test_loss_applies_label_smoothing_to_soft_targets():
    model = ViTClassifier(["a", "b"], {"size": 8}, label_smoothing=0.2, **SMALL_VIT)
    images = torch.randint(256, (1, 3, 8, 8))
    expected = -(torch.tensor([0.7, 0.3]) * model(images).log_softmax(1)).sum()
    torch.testing.assert_close(model.loss(images, torch.tensor([[0.75, 0.25]])), expected)
