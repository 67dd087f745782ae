"""One small model from each timm family. `make test-slow` runs CI_MODELS, `make test-families` all."""

import pytest
import timm
import torch
from lightning import Trainer

from lit_vision import ImageData, TimmClassifier
from lit_vision.modules import timm_nets
from lit_vision.support.errors import InputError
from tests.samples import write_classes

MODEL_NAMES = """
beit_base_patch16_224 caformer_s18 cait_xxs24_224 coat_tiny convit_tiny convmixer_768_32 cpubone_nano
crossvit_tiny_240 cs3darknet_focus_s csatv2 cspnext_tiny davit_tiny deepseek_vit_412m
deit_tiny_distilled_patch16_224 densenet121 dla34 dpn68 edgenext_xx_small efficientformer_l1
efficientformerv2_s0 efficientvim_m1 efficientvit_b0 efficientvit_m0 emo_1m eva02_tiny_patch14_224
fasternet_t1 fastvit_t8 focalnet_tiny_srf gcvit_xxtiny gemma4_vit_167m_enc ghostnet_050 gmlp_ti16_224
halonet_h1 hardcorenas_b hgnetv2_b0 hiera_tiny_224 hrnet_w18_small iformer_t inception_next_atto
inception_resnet_v2 inception_v3 inception_v4 lcnetv2_small legacy_seresnet18 levit_128 lowformer_b0
maxvit_pico_rw_256 mobilenetv3_small_050 mobilenetv5_base mobilevit_xxs mvitv2_tiny
naflexvit_base_patch16_gap nasnetalarge nest_tiny nextvit_small pit_ti_224 pnasnet5large pvt_v2_b0
qwen3_vit_88m rdnet_tiny regnety_004 repghostnet_050 repvit_m1 res2next50 resnest14d resnetv2_18 rexnet_100
sam2_hiera_tiny samvit_base_patch16_224 selecsls42 sequencer2d_s shvit_s1 skresnet18 starnet_s050
swiftformer_xs swin_tiny_patch4_window7_224 swinv2_cr_tiny_384 swinv2_tiny_window8_256 test_byobnet
test_convnext test_mambaout test_nfnet test_resnet test_vit test_vit_relpos tiny_vit_5m_224 tinynet_e
tinynext_t tnt_s_legacy_patch16_224 tresnet_m twins_svt_small vgg11 visformer_tiny vit_tiny_r_s16_p8_224
vitamin_small_224 volo_d1_224 vovnet39a xception xception41p xcit_nano_12_p8_224
""".split()  # noqa: SIM905
CI_MODELS = {
    "crossvit_tiny_240",  # two branches, each with a head
    "deit_tiny_distilled_patch16_224",  # a distillation token and head
    "densenet121",
    "efficientvit_m0",  # BatchNorm inside the head
    "eva02_tiny_patch14_224",  # rotary position embeddings
    "halonet_h1",  # rejected
    "inception_v3",
    "levit_128",  # attention biases that are cached in eval mode
    "mobilenetv3_small_050",  # a hidden layer after the pooling
    "swin_tiny_patch4_window7_224",  # channels-last features
    "test_convnext",
    "test_resnet",
}
EXPECTED_ERRORS = {
    "gemma4_vit_167m_enc": "encoder with no head",
    "halonet_h1": "cannot take images of 128 px",
}
IMAGE_SIZES = {"deepseek_vit_412m": 112}
TIMM_ARGS = {"deepseek_vit_412m": {"depth": 2}}


@pytest.mark.families
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=pytest.mark.slow if name in CI_MODELS else ())
        for name in MODEL_NAMES
        if timm.is_model(name)
    ],
)
def test_model_is_probed_trained_and_restored_or_rejected_before_training(tmp_path, name):
    write_classes(tmp_path / "data", count=3)
    pretrained_cfg = timm_nets.resolve_model_name(name)[1]
    data = ImageData(
        "data",
        batch_size=3,
        image_size=pretrained_cfg.input_size[-1]
        if pretrained_cfg.fixed_input_size
        else IMAGE_SIZES.get(name, 128),
    )
    settings = {"name": name, "pretrained": False, "timm_args": TIMM_ARGS.get(name), "layer_decay": 0.9}
    if name in EXPECTED_ERRORS:
        with pytest.raises(InputError, match=EXPECTED_ERRORS[name]):
            TimmClassifier.for_data(data, **settings)
        return
    model = TimmClassifier.for_data(data, train_blocks=1, **settings)
    model.probe.schedule()
    trainable_count = sum(parameter.requires_grad for parameter in model.parameters())
    assert 0 < trainable_count < len([*model.parameters()])
    trainer = Trainer(max_steps=1, logger=False, enable_checkpointing=False, num_sanity_val_steps=0)
    trainer.fit(model, data)
    trainer.save_checkpoint("model.ckpt", weights_only=True)
    images = next(iter(data.test_dataloader()))[0][:1]
    with torch.no_grad():
        torch.testing.assert_close(
            TimmClassifier.restore("model.ckpt")(images), model.eval()(images), atol=1e-3, rtol=1e-3
        )
    (tmp_path / "model.ckpt").unlink()
