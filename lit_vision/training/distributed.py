"""Distributed runs, whose ranks are started by Lightning (`--trainer.devices`), torchrun or SLURM."""

import atexit
import gc
import json
import os
import subprocess
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any

import timm.layers
import torch
from lightning import Trainer
from lightning.pytorch.plugins import LayerSync
from lightning.pytorch.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.distributed import DistError

from lit_vision.data.datamodule import ImageData
from lit_vision.support.console import log_warning
from lit_vision.support.errors import ResumableError, format_list, require
from lit_vision.support.lightning_compat import adjust_ddp, get_subprocesses
from lit_vision.support.slurm import count_srun_tasks

BARRIER_TIMEOUT = timedelta(days=2)
HEARTBEAT_INTERVAL = timedelta(seconds=0.5)
HEARTBEAT_TIMEOUT = timedelta(seconds=30)  # long enough for a call that holds the GIL during a scan
EXITED_HEARTBEAT = "exited"
LOST_RANK_MESSAGE = "another rank has exited or is unreachable; see its output. Saved checkpoints are intact"


def get_cluster_topology() -> tuple[int, int] | None:
    """Return the node count and the ranks per node, or None unless torchrun or srun started the ranks."""
    if TorchElasticEnvironment.detect():
        world_size = int(os.environ["WORLD_SIZE"])
        ranks_per_node = int(os.environ["LOCAL_WORLD_SIZE"])
    elif (world_size := count_srun_tasks()) > 1:
        ranks_per_node = int(os.environ.get("SLURM_NTASKS_PER_NODE", 0))
        require(
            ranks_per_node and world_size % ranks_per_node == 0,
            f"srun started {world_size} tasks, but SLURM_NTASKS_PER_NODE is {ranks_per_node or 'not set'}; "
            "pass --ntasks-per-node instead of --ntasks, with one task per GPU",
        )
    else:
        return None
    return world_size // ranks_per_node, ranks_per_node


def get_cluster_settings(settings: dict[str, Any]) -> tuple[dict[str, Any], list[Any]]:
    """Return the Trainer arguments and plugins that depend on how this process was launched."""
    strategy = settings["strategy"]
    require(
        isinstance(strategy, DDPStrategy) or strategy in ("auto", "ddp", "ddp_find_unused_parameters_true"),
        f"trainer.strategy {strategy} is not supported; use auto or ddp",
    )
    topology = get_cluster_topology()
    if topology is None:
        require(
            settings["num_nodes"] == 1,
            f"trainer.num_nodes is {settings['num_nodes']}; start a multi-node run with torchrun or srun",
        )
        if SLURMEnvironment.detect() and int(os.environ["SLURM_NTASKS"]) > 1 and settings["devices"] == 1:
            log_warning(
                f"this run uses 1 of the job's {os.environ['SLURM_NTASKS']} tasks; "
                "to use all of them, start it with srun"
            )
        return {}, [LightningEnvironment()]
    node_count, ranks_per_node = topology
    devices = settings["devices"] if isinstance(settings["devices"], list) else ranks_per_node
    return {"num_nodes": node_count, "devices": devices}, [_create_cluster_environment()]


def _create_cluster_environment() -> ClusterEnvironment:
    if TorchElasticEnvironment.detect():
        return TorchElasticEnvironment()
    # Automatic requeueing saves hpc_ckpt_* files, which any later run in the same directory would load.
    return SLURMEnvironment(auto_requeue=False)


class DataBarrier:
    """Synchronizes the ranks of torchrun or srun before they index the dataset, and again afterwards.

    The first scan can take hours, far longer than Lightning's timeout. The barrier uses only the rendezvous
    store, because a gloo group binds the address of the host name, which is often loopback. The store does
    not report disconnections, so each rank writes a heartbeat, and the wait fails when a heartbeat stops.
    """

    def __init__(self) -> None:
        self.is_pending = get_cluster_topology() is not None
        if not self.is_pending:
            return
        environment = _create_cluster_environment()
        self.rank = environment.global_rank()
        self.world_size = environment.world_size()
        os.environ["MASTER_ADDR"] = environment.main_address
        os.environ["MASTER_PORT"] = str(environment.main_port)
        # torchrun's store keeps its keys when the ranks are restarted.
        prefix = f"data_barrier/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
        try:
            rendezvous_store, *_ = next(torch.distributed.rendezvous("env://", self.rank, self.world_size))
            self.store = torch.distributed.PrefixStore(prefix, rendezvous_store)
            for name in ("broadcast", "fingerprint"):
                self.store.set(f"{name}/{self.rank}", "")
            self.store.set(f"heartbeat/{self.rank}", "")
            self.store.wait(self._get_keys("heartbeat"))
        except DistError as error:
            raise build_lost_rank_error(error) from error
        self.store.set_timeout(HEARTBEAT_TIMEOUT)
        self.stop_event = threading.Event()
        self.heartbeat_thread = threading.Thread(target=self._write_heartbeats, daemon=True)
        self.heartbeat_thread.start()
        atexit.register(self._stop_heartbeat)

    def broadcast[Value](self, compute: Callable[[], Value]) -> Value:
        """Return rank 0's JSON value of `compute()`. Call it at most once, before `synchronize`."""
        if not self.is_pending:
            return compute()
        value = compute() if self.rank == 0 else None
        try:
            return json.loads(self._gather_values("broadcast", json.dumps(value))[0])
        except DistError as error:
            raise build_lost_rank_error(error) from error

    def synchronize(self, data: ImageData) -> None:
        """Build this node's caches, wait for the other ranks, and check that all have the same dataset."""
        if not self.is_pending:
            return
        self.is_pending = False
        try:
            fingerprints = self._gather_values("fingerprint", data.dataset.index.fingerprint)
            self.store.set(f"done/{self.rank}", "")
            if self.rank == 0:  # it hosts the store, and may exit next
                self.store.wait(self._get_keys("done"))
        except DistError as error:
            raise build_lost_rank_error(error) from error
        finally:
            self._stop_heartbeat()  # before the loaders fork
        mismatched_ranks = [rank for rank, value in enumerate(fingerprints) if value != fingerprints[0]]
        require(
            not mismatched_ranks,
            f"the images or labels on rank {format_list(mismatched_ranks)} differ from those on rank 0; "
            "copy data.source to that node again",
        )

    def _gather_values(self, name: str, value: str) -> list[str]:
        """Publish this rank's `value` under `name`, and poll until every rank has published one."""
        self.store.set(f"{name}/{self.rank}", value)
        keys = self._get_keys(name) + self._get_keys("heartbeat")
        last_heartbeats = [""] * self.world_size
        # Timeouts are counted in polls, so that time for which the job was suspended does not count.
        last_change_polls = [0] * self.world_size
        for poll in range(BARRIER_TIMEOUT // HEARTBEAT_INTERVAL):
            entries = [entry.decode() for entry in self.store.multi_get(keys)]
            values = entries[: self.world_size]
            if all(values):
                return values
            for rank, heartbeat in enumerate(entries[self.world_size :]):
                if heartbeat != last_heartbeats[rank]:
                    last_heartbeats[rank] = heartbeat
                    last_change_polls[rank] = poll
                heartbeat_age = (poll - last_change_polls[rank]) * HEARTBEAT_INTERVAL
                if heartbeat == EXITED_HEARTBEAT or heartbeat_age > HEARTBEAT_TIMEOUT:
                    raise ResumableError(f"{LOST_RANK_MESSAGE}\n(the heartbeat of rank {rank} has stopped)")
            time.sleep(HEARTBEAT_INTERVAL.total_seconds())
        raise ResumableError(f"another rank has not indexed the dataset after {BARRIER_TIMEOUT.days} days")

    def _write_heartbeats(self) -> None:
        key = f"heartbeat/{self.rank}"
        with suppress(DistError):  # `synchronize` reports a lost store
            while not self.stop_event.wait(HEARTBEAT_INTERVAL.total_seconds()):
                self.store.set(key, str(time.monotonic()))
            self.store.set(key, EXITED_HEARTBEAT)

    def _stop_heartbeat(self) -> None:
        atexit.unregister(self._stop_heartbeat)
        self.stop_event.set()
        self.heartbeat_thread.join()

    def _get_keys(self, name: str) -> list[str]:
        return [f"{name}/{rank}" for rank in range(self.world_size)]


def is_lost_rank(error: BaseException) -> bool:
    """Return whether `error` is a failure to communicate with another rank."""
    # gloo has no exception class of its own.
    is_gloo_error = isinstance(error, RuntimeError) and "gloo/transport" in str(error)
    return is_gloo_error or isinstance(error, DistError)


def build_lost_rank_error(cause: BaseException) -> ResumableError:
    first_line = str(cause).strip().partition("\n")[0]
    return ResumableError(f"{LOST_RANK_MESSAGE}\n({first_line[:300]})")


def configure_ddp(trainer: Trainer) -> None:
    """Make a run on several devices equivalent to a run on one."""
    strategy = trainer.strategy
    if isinstance(strategy, DDPStrategy):
        layer_sync = TimmSyncBatchNorm() if strategy.root_device.type == "cuda" else None
        # Without `find_unused_parameters`, DDP rebuilds its gradient buckets after the first step, so a
        # resumed run would sum the gradients in a different order. With two ranks the order has no effect.
        adjust_ddp(strategy, find_unused_parameters=trainer.world_size > 2, layer_sync=layer_sync)


class TimmSyncBatchNorm(LayerSync):
    """Batch statistics over all GPUs. torch's conversion would drop the activations inside timm's norms."""

    def apply(self, model: nn.Module) -> nn.Module:
        return timm.layers.convert_sync_batchnorm(model).train()

    def revert(self, model: nn.Module) -> nn.Module:
        return model  # SyncBatchNorm has the same state_dict and evaluation behavior as BatchNorm


def destroy_process_group() -> None:
    """Stop gloo's threads, which abort the process if they are still freeing a tensor when Python exits.

    Every rank must call this: with NCCL it blocks until the others do.
    """
    if torch.distributed.is_initialized():
        gc.collect()  # the DDP wrapper would keep the group alive
        torch.distributed.destroy_process_group()


def terminate_subprocesses(trainer: Trainer, timeout_seconds: float) -> None:
    """Wait up to `timeout_seconds` for each rank that this process launched, then kill it."""
    for process in get_subprocesses(trainer):
        try:
            process.wait(timeout_seconds)
        except subprocess.TimeoutExpired:
            process.kill()
            process.returncode = 0  # otherwise Lightning kills this process before it prints its error


def is_launched_subprocess() -> bool:
    """Return whether this process is a rank that Lightning launched."""
    return int(os.environ.get("LOCAL_RANK", 0)) > 0 and not TorchElasticEnvironment.detect()
