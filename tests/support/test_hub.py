import os
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from subprocess import run

import pytest
import timm
import torch
from huggingface_hub import constants
from safetensors.torch import save_file

from lit_vision import ImageData, TimmClassifier
from lit_vision.support.hub import limit_hub_timeouts
from tests.samples import PROJECT_ROOT, write_parquet

MODEL_NAME = "test_vit.r160_in1k"
LARGE_TIMEOUT_SECONDS = 1_500_000_000
TIMEOUT_VARIABLES = ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT")


@pytest.fixture
def published_weights(hub):
    """Serve random weights for MODEL_NAME and a 24-image cifar100, and return the weights."""
    weights_path = hub / f"timm/{MODEL_NAME}/resolve/main/model.safetensors"
    weights_path.parent.mkdir(parents=True)
    torch.manual_seed(0)
    state_dict = timm.create_model(MODEL_NAME).state_dict()
    save_file(state_dict, weights_path)
    dataset_directory = hub / "datasets/uoft-cs/cifar100/resolve/main/cifar100"
    for seed, split in enumerate(("train", "test")):
        write_parquet(dataset_directory / f"{split}-00000-of-00001.parquet", 12, seed, label="fine_label")
    return state_dict


@pytest.mark.parametrize("variable", TIMEOUT_VARIABLES)
def test_python_api_downloads_with_very_large_timeout(published_weights, monkeypatch, variable):
    monkeypatch.setattr(constants, variable, LARGE_TIMEOUT_SECONDS)
    data = ImageData("cifar100")
    model = TimmClassifier.for_data(data, name=MODEL_NAME)
    assert len(data.index) == 24
    assert torch.equal(model.net.pos_embed, published_weights["pos_embed"])
    assert getattr(constants, variable) == LARGE_TIMEOUT_SECONDS


@pytest.mark.slow
def test_cli_downloads_with_very_large_timeouts_in_environment(published_weights, server, tmp_path):
    environment = os.environ | dict.fromkeys(TIMEOUT_VARIABLES, str(LARGE_TIMEOUT_SECONDS))
    environment |= {
        "HF_ENDPOINT": server,
        "HF_HUB_OFFLINE": "0",
        "HF_HUB_CACHE": str(tmp_path / "weights"),
        "PYTHONPATH": str(PROJECT_ROOT),
    }
    command = [sys.executable, "-m", "lit_vision", "prepare", "--data.source", "cifar100"]
    command += ["--model", "TimmClassifier", "--model.name", MODEL_NAME]
    process = run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert process.returncode == 0, process.stderr
    assert list(tmp_path.glob("weights/*/snapshots/*/model.safetensors"))


def test_limit_hub_timeouts_keeps_small_timeouts(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 7)
    with limit_hub_timeouts():
        assert constants.HF_HUB_ETAG_TIMEOUT == 7


@pytest.fixture(params=[(401, "GatedRepo"), (403, "GatedRepo"), (401, None), (403, None)], ids=str)
def denied_status_code(request, hub, monkeypatch):
    """Point huggingface_hub at a loopback server that denies every request, and return its status code."""
    status_code, error_code = request.param

    class AccessDeniedHandler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(status_code)
            if error_code:
                self.send_header("X-Error-Code", error_code)
            self.end_headers()

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), AccessDeniedHandler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        template = f"http://127.0.0.1:{server.server_port}/{{repo_id}}/resolve/{{revision}}/{{filename}}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        yield status_code
        server.shutdown()


def test_access_denied_error_suggests_login_for_weights_and_datasets(cli, tiny_data, denied_status_code):
    model_flags = ["--model", "TimmClassifier", "--model.name", MODEL_NAME]
    weights_error = cli("prepare", *model_flags, "--data.source", tiny_data, status=2).err
    dataset_error = cli("prepare", "--data.source", "cifar100", status=2).err
    assert "--model.weights" in weights_error
    assert "--data.source" in dataset_error
    for message in (weights_error, dataset_error):
        assert f"HTTP {denied_status_code}" in message
        assert "hf auth login" in message
        assert "Check the connection" not in message
