import pytest
from lightning import Callback
from lightning.pytorch.callbacks import Timer

from lit_vision import ImageData, ViTClassifier
from lit_vision.config.loading import parse_config
from lit_vision.config.monitor_check import require_logged_monitor
from lit_vision.support.errors import InputError
from lit_vision.support.plugins import get_import_path
from tests.trainers import SMALL_VIT, build_quiet_trainer


class DescribedViT(ViTClassifier):
    def describe(self):
        return "a subclass that logs nothing"


class LoggingViT(ViTClassifier):
    def validation_step(self, *args):
        self.log("val/auroc", 2.0)
        return super().validation_step(*args)


class LoggingCallback(Callback):
    def on_validation_epoch_end(self, trainer, model):
        model.log("val/kappa", 1.0)


def check_unknown_monitor(model_class, callback_class):
    flags = ["--monitor=val/kappa", "--monitor_mode=max", f"--model={get_import_path(model_class)}"]
    require_logged_monitor(
        parse_config("fit", [*flags, f"--trainer.callbacks+={get_import_path(callback_class)}"])
    )


@pytest.mark.parametrize("model_class", [ViTClassifier, DescribedViT])
def test_unknown_monitor_is_rejected_if_no_code_can_log_it(model_class):
    with pytest.raises(InputError, match="does not log --monitor val/kappa"):
        check_unknown_monitor(model_class, Timer)


def test_unknown_monitor_is_accepted_if_custom_code_may_log_it():
    check_unknown_monitor(LoggingViT, Timer)
    check_unknown_monitor(ViTClassifier, LoggingCallback)


def test_subclass_may_log_its_own_auroc(tiny_data):
    data = ImageData(tiny_data, num_workers=0)
    (metrics,) = build_quiet_trainer().validate(LoggingViT.for_data(data, **SMALL_VIT), data, verbose=False)
    assert metrics["val/auroc"] <= 1
    assert metrics["val/own_auroc"] == 2
