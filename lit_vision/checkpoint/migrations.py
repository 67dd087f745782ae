"""Migrates checkpoints of earlier formats in memory, as they are read."""

import re
from typing import Any

from lit_vision.data.splits.lineage import DataLineage
from lit_vision.support.files import escape_invalid_bytes
from lit_vision.support.lightning_compat import get_saved_position

FORMAT = 3  # increment it, and add a migration below, whenever the meaning of a checkpoint changes


def migrate_checkpoint(checkpoint: dict[str, Any]) -> None:
    """Upgrade `checkpoint` in place to FORMAT."""
    metadata = checkpoint["lit_vision"]
    for version, migrate in ((2, _migrate_to_format_2), (3, _migrate_to_format_3)):
        if metadata["format"] < version:
            migrate(checkpoint)
            metadata["format"] = version


def _migrate_to_format_2(checkpoint: dict[str, Any]) -> None:
    """Add the lineage, the sampler state and the scheduler, and pin format 1's layout and layer numbering."""
    metadata = checkpoint["lit_vision"]
    lineage = DataLineage()
    if data_state := checkpoint.get("ImageData"):
        lineage = DataLineage.from_digests(
            {split: data_state[split].cpu().numpy() for split in ("train", "val")}
        )
        data_state["position"] = get_saved_position(checkpoint)
    metadata["seen"] = lineage.to_tensors()
    metadata["classes"] = [escape_invalid_bytes(name) for name in metadata["classes"]]
    metadata["by_stage"] = True
    metadata["net_only"] = True  # the optimizer lacks any layers that a subclass added
    if "data" in metadata["config"]:
        metadata["config"]["data"]["layout"] = "plain"
    model_config = metadata["config"]["model"]
    model_config["class_path"] = re.sub(
        r"^lit_vision\.modules\.(vit|timm|net)\.", "lit_vision.", model_config["class_path"]
    )
    if "sitting" in checkpoint:
        checkpoint["elapsed"] = checkpoint.pop("sitting")
        checkpoint["callbacks"]["SaveBest"] = checkpoint["callbacks"].pop("KeepBest")
    for optimizer_state in checkpoint.get("optimizer_states", []):
        if not checkpoint["lr_schedulers"]:
            checkpoint["lr_schedulers"] = [{"last_epoch": checkpoint["global_step"]}]
        for group in optimizer_state["param_groups"]:
            group["lr"] = group["initial_lr"] = group.pop("peak_lr", group["lr"])


def _migrate_to_format_3(checkpoint: dict[str, Any]) -> None:
    """Rename the callback states and LoRA matrices, keep LoRA's final norm frozen, and infer no groups."""
    metadata = checkpoint["lit_vision"]
    metadata["lora_trains_norm"] = False  # the optimizer state has no entry for it
    metadata.setdefault("soft_head", {})

    metadata["legacy_layout"] = True  # other rules selected its label files
    data_config = metadata["config"].get("data", {})
    if data_config.get("layout") == "auto" and not metadata["seen"]["groups"].any():
        data_config["group_by"] = "none"  # groups were never inferred

    callback_states = checkpoint.get("callbacks", {})
    for old_key, new_key in (("SaveBest", "BestCheckpoint"), ("Mining", "HardExampleMining")):
        if old_key in callback_states:
            callback_states[new_key] = callback_states.pop(old_key)

    lora_suffixes = {"down": "lora_A", "up": "lora_B"}
    for old_name in list(checkpoint.get("lora", {})):
        layer_name, _, suffix = old_name.rpartition(".")
        for tensors in (checkpoint["lora"], checkpoint.get("trained_weights", {})):
            if suffix in lora_suffixes and old_name in tensors:
                tensors[f"{layer_name}.{lora_suffixes[suffix]}"] = tensors.pop(old_name)


def add_missing_parameter_groups(checkpoint: dict[str, Any], groups: list[dict[str, Any]]) -> None:
    """Append the `groups` that a format 1 optimizer lacks, without optimizer state."""
    if not (checkpoint["lit_vision"].get("net_only") and checkpoint.get("optimizer_states")):
        return
    saved_groups = checkpoint["optimizer_states"][0]["param_groups"]
    if "muon" not in saved_groups[0]:  # a custom `configure_optimizers` built them
        return
    for group in groups[len(saved_groups) :]:
        first_index = sum(len(saved_group["params"]) for saved_group in saved_groups)
        indices = list(range(first_index, first_index + len(group["params"])))
        saved_groups.append(saved_groups[0] | group | {"params": indices})
