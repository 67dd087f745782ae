import json
from pathlib import Path

import pytest
import timm
import torch

from lit_vision.support.errors import InputError
from lit_vision.training.distributed import TimmSyncBatchNorm, get_cluster_topology
from tests.processes import FAULT_INJECTOR_ARGS, find_free_port, run_process, start_process, wait_for_process
from tests.samples import read_checkpoint, read_metrics, read_summary, write_parquet

slow = pytest.mark.slow

NCCL_TEARDOWN_CALLBACK = """
import atexit, os, signal, time
import torch
from lightning import Callback
from lightning.fabric.utilities.distributed import _destroy_dist_connection
from lit_vision.support.errors import InputError

class NcclTeardown(Callback):
    def setup(self, trainer, model, stage):
        # As with NCCL: Lightning destroys the group at exit, which blocks unless every rank does so.
        atexit.register(_destroy_dist_connection)
        torch.distributed.destroy_process_group = lambda: time.sleep(1800)

    def on_train_batch_start(self, trainer, *args):
        if trainer.global_rank == 1 and trainer.global_step == 2:
            raise InputError("injected failure")

    def on_test_batch_start(self, trainer, *args):
        if trainer.global_rank == 1:
            os.kill(os.getpid(), signal.SIGTERM)
"""


def assert_runs_close(expected_run, actual_run):
    def read_weights(run):
        # The key bias does not affect attention, so its gradient is rounding noise, which Adam amplifies.
        state_dict = read_checkpoint(run)["state_dict"]
        return {name: tensor for name, tensor in state_dict.items() if "qkv.bias" not in name}

    def read_losses(run):
        return [row["train/loss"] for row in read_metrics(run) if "lr" in row]

    torch.testing.assert_close(read_weights(expected_run), read_weights(actual_run), atol=2e-4, rtol=1e-3)
    for split in ("val", "test"):
        assert read_summary(actual_run)[split] == pytest.approx(read_summary(expected_run)[split], abs=1e-3)
    assert read_losses(actual_run) == pytest.approx(read_losses(expected_run), abs=1e-3)


def build_srun_environments(job_name="job"):
    """Return the environment variables that srun sets for each of two tasks."""
    job = {
        "SLURM_JOB_NAME": job_name,
        "SLURM_STEP_ID": "0",
        "SLURM_NTASKS": "2",
        "SLURM_NTASKS_PER_NODE": "2",
        "SLURM_NODEID": "0",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(find_free_port()),
    }
    return [job | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank} for rank in ("0", "1")]


@pytest.fixture
def single_process_run(cli, tiny_run_args):
    cli("fit", *tiny_run_args, "--run_dir", "single")
    return "single"


@pytest.fixture
def nccl_teardown_args():
    Path("nccl_teardown.py").write_text(NCCL_TEARDOWN_CALLBACK)
    return ["--trainer.callbacks+=nccl_teardown.NcclTeardown"]


@slow
def test_two_ranks_match_one_process_and_draw_different_dropout_masks(tiny_run_args, single_process_run):
    fit = ["fit", *tiny_run_args, *FAULT_INJECTOR_ARGS, "--trainer.devices", 2]
    output = run_process(*fit, record=True, fresh_interpreter=True)  # so that import warnings are checked too
    assert output.count("12 images a step = 2 devices x 6") == 1
    assert "warn" not in output.lower().replace("warning       the val metrics cover too few", "")
    assert_runs_close(single_process_run, *Path("runs").glob("*/*"))
    assert len({tuple(json.loads(path.read_text())) for path in Path().glob("draw*.json")}) == 2


@slow
@pytest.mark.parametrize(("faults", "status"), [({}, 0), ({"step": 6, "signals": ["SIGTERM"]}, 143)])
def test_gloo_ranks_start_no_loader_workers_and_destroy_process_group(tiny_run_args, faults, status):
    flags = ["--trainer.devices", 2, "--data.augment.crop_scale", 0.5, "--data.num_workers", 1]
    run_process(
        "fit", *tiny_run_args, *FAULT_INJECTOR_ARGS, *flags, watch_threads=True, status=status, **faults
    )
    states_in_training = [json.loads(path.read_text()) for path in Path().glob("training*.json")]
    states_at_exit = [json.loads(path.read_text()) for path in Path().glob("exit*.json")]
    assert states_in_training == ([] if status else [{"gloo": True, "workers": 0}] * 2)
    assert [state["gloo"] for state in states_at_exit] == [False, False]


@slow
def test_a_failing_rank_prints_its_error_and_skips_the_blocking_teardown(tiny_run_args, nccl_teardown_args):
    arguments = ["fit", *tiny_run_args, *nccl_teardown_args, "--run_dir", "run"]
    ranks = [start_process(*arguments, environment=variables) for variables in build_srun_environments()]
    assert "error: injected failure" in wait_for_process(ranks[1], 2)
    assert "another rank has exited" in wait_for_process(ranks[0], 1)


@slow
def test_a_rank_signaled_during_evaluation_skips_the_blocking_teardown(finished_run, nccl_teardown_args):
    arguments = ["test", "--ckpt_path", finished_run, *nccl_teardown_args]
    ranks = [start_process(*arguments, environment=variables) for variables in build_srun_environments()]
    wait_for_process(ranks[1], 143)
    assert "another rank has exited" in wait_for_process(ranks[0], 1)


@pytest.mark.parametrize(
    "flags", [["--data.batch_size", 6, "--trainer.accumulate_grad_batches", 2], ["--config", "low_memory"]]
)
def test_gradient_accumulation_matches_the_full_batch(cli, tiny_run_args, single_process_run, flags):
    cli("fit", *tiny_run_args, *flags, "--run_dir", "accumulated")
    assert_runs_close(single_process_run, "accumulated")


@slow
@pytest.mark.parametrize("rank_count", [2, 3])
@pytest.mark.parametrize("image_count", [1, 5, 101])
def test_evaluation_counts_each_image_once(cli, finished_run, tmp_path, image_count, rank_count):
    write_parquet(tmp_path / "data/test.parquet", image_count, seed=3, names=["red", "blue", "green"])
    arguments = ["test", "--ckpt_path", finished_run, "--data.source", "data"]
    expected = cli(*arguments).out.splitlines()[-1]
    assert expected.endswith(f"({image_count} images)")
    assert expected in run_process(*arguments, "--trainer.devices", rank_count)


@slow
def test_two_torchrun_nodes_finish_one_run(tiny_run_args, single_process_run, tmp_path):
    launcher = [
        *("-m", "torch.distributed.run", "--nnodes=2"),
        *("--master-addr=127.0.0.1", f"--master-port={find_free_port()}"),
    ]
    nodes = [
        start_process(
            *("fit", *tiny_run_args, "--run_dir", "shared"),
            launcher=[*launcher, f"--node-rank={node_rank}"],
            environment={"LIT_VISION_CACHE": str(tmp_path / f"cache{node_rank}")},
        )
        for node_rank in (0, 1)
    ]
    assert ["Finished" in wait_for_process(node) for node in nodes] == [True, False]
    assert_runs_close(single_process_run, "shared")


@slow
@pytest.mark.parametrize("job_name", ["job", "interactive"])
def test_srun_tasks_finish_one_run(tiny_run_args, single_process_run, job_name):
    environments = build_srun_environments(job_name)
    assert "--run_dir" in run_process("fit", *tiny_run_args, environment=environments[0], status=2)
    arguments = ["fit", *tiny_run_args, "--run_dir", "shared"]
    ranks = [start_process(*arguments, environment=variables) for variables in environments]
    outputs = [wait_for_process(rank) for rank in ranks]
    assert "2 devices" in outputs[0]
    assert_runs_close(single_process_run, "shared")


@pytest.mark.parametrize("tasks_per_node", [None, "4"])
def test_srun_without_a_matching_ntasks_per_node_is_rejected(monkeypatch, tasks_per_node):
    monkeypatch.setenv("SLURM_STEP_ID", "0")
    monkeypatch.setenv("SLURM_NTASKS", "2")
    if tasks_per_node:
        monkeypatch.setenv("SLURM_NTASKS_PER_NODE", tasks_per_node)
    with pytest.raises(InputError, match="srun started 2 tasks.*pass --ntasks-per-node"):
        get_cluster_topology()


def test_sbatch_without_srun_runs_one_process_and_warns(cli, tiny_run_args, monkeypatch):
    for name, value in {"SLURM_NTASKS": "2", "SLURM_NTASKS_PER_NODE": "2", "SLURM_PROCID": "0"}.items():
        monkeypatch.setenv(name, value)
    assert "start it with srun" in cli("fit", *tiny_run_args).out


@slow
def test_linear_probe_balancing_and_frozen_layers_match_on_two_ranks(cli, tiny_data):
    torch.manual_seed(0)
    torch.save(timm.create_model("test_vit").state_dict(), "weights.pth")
    arguments = [
        *("fit", "--model", "TimmClassifier", "--model.name", "test_vit", "--model.weights", "weights.pth"),
        *("--model.train_blocks", 2, "--model.probe_images", 31, "--model.grad_checkpointing", "true"),
        *("--data.source", tiny_data, "--data.image_size", 32, "--data.balance", "true"),
        *("--model.lr", 1e-5, "--trainer.max_epochs", 2),
    ]
    cli(*arguments, "--run_dir", "single")
    run_process(*arguments, "--run_dir", "distributed", "--trainer.devices", 2)
    assert read_metrics("distributed")[0] == pytest.approx(read_metrics("single")[0], abs=1e-3)
    key = "net.blocks.5.mlp.fc1.weight"
    weights = [read_checkpoint(run)["state_dict"][key] for run in ("single", "distributed")]
    torch.testing.assert_close(*weights, atol=5e-5, rtol=0)


@slow
def test_resume_on_another_device_count_is_reported_and_uses_the_same_batches(
    tiny_run_args, single_process_run
):
    arguments = ["fit", *tiny_run_args, *FAULT_INJECTOR_ARGS, "--run_dir", "run"]
    run_process(*arguments, step=2, signals=["SIGTERM"], status=143)
    assert "the run was on CPU" in run_process(*arguments, "--trainer.devices", 2)
    assert_runs_close(single_process_run, "run")


@slow
def test_divergence_on_two_ranks_is_reported_once(tiny_run_args):
    output = run_process("fit", *tiny_run_args, "--model.lr", 1e30, "--trainer.devices", 2, status=1)
    assert output.count("diverged") == 1


def test_a_batch_size_not_divisible_by_the_device_count_is_rejected(cli, tiny_run_args, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert "use 10 or 15" in cli("fit", *tiny_run_args, "--trainer.devices", 5, status=2).err


def test_sync_batch_norm_conversion_keeps_timm_activations():
    torch.manual_seed(0)
    net = timm.create_model("test_efficientnet").eval()
    images = torch.randn(2, 3, 32, 32)
    expected = net(images)
    converted = TimmSyncBatchNorm().apply(net)
    assert any(isinstance(module, torch.nn.SyncBatchNorm) for module in converted.modules())
    assert torch.equal(converted.eval()(images), expected)
