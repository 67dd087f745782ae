import pytest
import torch

from lit_vision.support.errors import InputError
from lit_vision.training import hardware
from lit_vision.training.hardware import choose_hardware
from tests.samples import read_summary


@pytest.mark.parametrize(
    ("has_cuda", "has_bf16", "requested", "expected"),
    [
        (False, False, "auto", ("cpu", "32-true")),
        (True, True, "auto", ("cuda", "bf16-mixed")),
        (True, False, "auto", ("cuda", "16-mixed")),
        (True, True, "cpu", ("cpu", "32-true")),
        (False, False, "mps", ("mps", "32-true")),
    ],
)
def test_default_precision_depends_on_the_device_and_mps_is_opt_in(
    monkeypatch, has_cuda, has_bf16, requested, expected
):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: has_cuda)
    monkeypatch.setattr(
        torch.cuda, "is_bf16_supported", lambda including_emulation: has_bf16 or including_emulation
    )
    monkeypatch.setattr(torch.cuda, "get_arch_list", list)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert tuple(choose_hardware(requested, None).values()) == expected


@pytest.mark.parametrize(("accelerator", "precision"), [("cpu", "16-mixed"), ("mps", "bf16-mixed")])
def test_a_precision_that_the_device_does_not_support_is_rejected(accelerator, precision):
    with pytest.raises(InputError, match="32-true"):
        choose_hardware(accelerator, precision)


@pytest.mark.parametrize(
    ("system", "release", "has_nvidia_smi", "pci_vendor", "expects_warning"),
    [
        ("Linux", "6.1.0", False, "0x10de", True),
        ("Linux", "6.1.0", True, "0x8086", False),  # a CPU node of a cluster
        ("Linux", "5.15.0-microsoft-standard-WSL2", True, "0x1414", True),
        ("Windows", "11", True, None, True),
        ("Windows", "11", False, None, False),
    ],
)
def test_a_cpu_only_torch_warns_if_there_is_an_nvidia_gpu(
    monkeypatch, capsys, tmp_path, system, release, has_nvidia_smi, pci_vendor, expects_warning
):
    if pci_vendor:
        device = tmp_path / "devices/0000:01:00.0"
        device.mkdir(parents=True)
        (device / "vendor").write_text(f"{pci_vendor}\n")
        (device / "class").write_text("0x030000\n")
    if has_nvidia_smi:
        (tmp_path / "nvidia-smi").touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(hardware, "PCI_DEVICES_DIRECTORY", tmp_path / "devices")
    monkeypatch.setattr("platform.system", lambda: system)
    monkeypatch.setattr("platform.release", lambda: release)
    monkeypatch.setattr(torch.version, "cuda", None)
    assert choose_hardware("auto", None)["accelerator"] == "cpu"
    assert ("CPU-only build; install a CUDA build" in capsys.readouterr().out) == expects_warning


@pytest.mark.parametrize(
    ("has_bf16", "requested", "expected"),
    [(True, None, "bf16-mixed"), (False, None, "32-true"), (True, "32", "32")],
)
def test_cpu_bf16_requires_native_support_and_an_unset_precision(monkeypatch, has_bf16, requested, expected):
    monkeypatch.setattr(hardware, "has_native_bf16", lambda: has_bf16)
    assert choose_hardware("cpu", requested, cpu_bf16=True)["precision"] == expected


def test_a_bf16_run_is_evaluated_in_fp32(cli, tiny_run_args):
    cli("fit", *tiny_run_args, "--trainer.precision", "bf16-mixed", "--run_dir", "run")
    for command, split in [("validate", "val"), ("test", "test")]:
        assert f"loss {read_summary('run')[split]['loss']:.4f}" in cli(command, "--ckpt_path", "run").out


@pytest.mark.parametrize(
    ("capability", "is_compatible"), [((6, 1), False), ((7, 5), True), ((8, 9), True), ((13, 0), True)]
)
def test_a_gpu_without_compatible_kernels_is_not_selected(monkeypatch, capsys, capability, is_compatible):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_80", "sm_90a", "compute_120"])
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: capability)
    assert choose_hardware("auto", "32")["accelerator"] == ("cuda" if is_compatible else "cpu")
    if not is_compatible:
        assert "too old for torch" in capsys.readouterr().out
        with pytest.raises(InputError, match="pip install"):
            choose_hardware("cuda", "32")
