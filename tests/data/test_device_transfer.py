from unittest.mock import Mock

import pytest
import torch

from lit_vision.data.device_transfer import to_device
from tests.samples import PROJECT_ROOT


@pytest.mark.parametrize(("device_name", "non_blocking"), [("cuda:1", True), ("mps", False), ("cpu", False)])
def test_to_device_is_non_blocking_only_on_cuda(device_name, non_blocking):
    tensor = Mock(spec=torch.Tensor)
    device = torch.device(device_name)
    assert to_device(tensor, device) is tensor.to.return_value
    tensor.to.assert_called_once_with(device, non_blocking=non_blocking)


def test_no_module_copies_with_unconditional_non_blocking():
    source_paths = (PROJECT_ROOT / "lit_vision").rglob("*.py")
    assert not [path for path in source_paths if "non_blocking=True" in path.read_text(encoding="utf-8")]
