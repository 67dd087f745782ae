import hashlib
import json
import os
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

import pytest
from huggingface_hub import constants
from hypothesis import settings
from tensorboard.summary.writer import event_file_writer

from lit_vision.commands.main import main
from tests.samples import PROJECT_ROOT, TINY_RUN_ARGS, write_parquet

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def isolate_environment(tmp_path_factory):
    """Keep every test from reading the user's cache, reaching a network, or using a GPU."""
    os.environ["LIT_VISION_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["HF_HUB_OFFLINE"] = "1"
    constants.HF_HUB_OFFLINE = True
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os.environ["PYTHONPATH"] = str(PROJECT_ROOT)  # subprocesses import this checkout, not an installed copy
    # Event files created in the same second are sorted by this counter as a string, where "10" < "9".
    event_file_writer._global_uid = event_file_writer.AtomicCounter(100_000)


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PL_GLOBAL_SEED", raising=False)


@pytest.fixture(scope="session")
def tiny_data(tmp_path_factory):
    """Write 60 training and 21 test images of 8 px, in three classes that differ in color."""
    directory = tmp_path_factory.mktemp("tiny")
    write_parquet(directory / "train.parquet", 60)
    write_parquet(directory / "test.parquet", 21, seed=1)
    return directory


@pytest.fixture(scope="session")
def tiny_run_args(tiny_data):
    """Return the flags of a `fit` that takes about one second."""
    return [*TINY_RUN_ARGS, "--data.source", str(tiny_data)]


class CommandResult(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def cli(capsys):
    """Return a function that runs a command in this process and checks its exit status."""

    def run_command(*argv, status=0):
        capsys.readouterr()
        try:
            actual_status = main([str(argument) for argument in argv])
        except SystemExit as system_exit:
            actual_status = system_exit.code
        result = CommandResult(actual_status, *capsys.readouterr())
        assert actual_status == status, result
        return result

    return run_command


@pytest.fixture
def run_until_sigterm(cli, monkeypatch):
    """Return a function that runs a command in this process, with SIGTERM during the step after `step`."""

    def run_command(*argv, step):
        with monkeypatch.context() as patch:
            patch.setenv("FAULT_INJECTION", json.dumps({"step": step, "signals": ["SIGTERM"]}))
            return cli(*argv, status=143)

    return run_command


@pytest.fixture(scope="session")
def finished_run(tiny_run_args, tmp_path_factory):
    """Return the directory of a finished run, which tests must not modify."""
    directory = tmp_path_factory.mktemp("finished")
    assert main(["fit", *tiny_run_args, "--trainer.max_epochs", "4", "--run_dir", str(directory)]) == 0
    return directory


class HubRequestHandler(SimpleHTTPRequestHandler):
    def end_headers(self):
        self.send_header("X-Repo-Commit", "0" * 40)
        self.send_header("ETag", hashlib.sha256(self.path.encode()).hexdigest())
        super().end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path):
    """Serve `tmp_path/served` on loopback, and yield its URL."""
    (tmp_path / "served").mkdir()
    with ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(HubRequestHandler, directory=tmp_path / "served")
    ) as server:
        # `shutdown` blocks for up to one poll interval.
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture
def hub(server, tmp_path, monkeypatch):
    """Mock the Hugging Face Hub, and return the directory that it serves."""
    template = server + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setenv("LIT_VISION_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache/weights"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    return tmp_path / "served"
