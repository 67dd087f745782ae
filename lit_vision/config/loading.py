"""Reads a run's settings from a checkpoint, then from recipes, config files and flags, in that order."""

import argparse
import pkgutil
import re
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import Namespace
from lightning.pytorch.cli import LightningArgumentParser

from lit_vision.checkpoint.allowlist import require_trusted
from lit_vision.checkpoint.io import Checkpoint
from lit_vision.config.arguments import get_flag_suggestions, get_run_parser
from lit_vision.config.auto_settings import inherit_backbone
from lit_vision.config.parser import parse_arguments
from lit_vision.config.schema import Config
from lit_vision.config.trust import find_custom_modules, find_named_modules, select_evaluation_settings
from lit_vision.data.factory import resolve_source_path
from lit_vision.modules.classifier import Classifier
from lit_vision.support.errors import InputError, format_list, format_suggestion, require
from lit_vision.support.settings import flatten_settings, get_defaults
from lit_vision.training.resume import read_resumable_checkpoint

PACKAGE = Path(__file__).parents[1]
RECIPES = PACKAGE / "configs" if (PACKAGE / "configs").is_dir() else PACKAGE.parent / "configs"


def parse_config(command: str, argv: list[str], parser: LightningArgumentParser | None = None) -> Config:
    """Parse the arguments of `command`. A checkpoint's settings are checked for trust before any import."""
    parser = parser or get_run_parser(command)
    arguments, config_paths = _inline_config_files(argv)
    flags = _parse_checkpoint_flags(argv)
    trusted = [*flags.trust, *find_named_modules(" ".join(arguments))]

    checkpoint = init_checkpoint = None
    defaults: dict[str, Any] = {}
    if flags.ckpt_path and command == "fit":
        checkpoint = read_resumable_checkpoint(flags.ckpt_path)
        defaults = checkpoint.config
    elif flags.ckpt_path:
        checkpoint = Checkpoint.read(flags.ckpt_path)
        defaults = select_evaluation_settings(checkpoint.config)
    elif flags.init_from:
        init_checkpoint = Checkpoint.read(flags.init_from)
        defaults = _get_init_defaults(init_checkpoint, has_config_files=bool(config_paths))
    require_trusted(find_custom_modules(defaults), trusted)

    parse = partial(parse_arguments, parser, arguments, partial(get_flag_suggestions, parser))
    namespace = parse(defaults)
    layout_resets = _get_layout_resets(defaults, checkpoint or init_checkpoint)
    if layout_resets and resolve_source_path(namespace.data.source) != defaults["data"]["source"]:
        # The checkpoint's layout describes its own data, which the arguments have replaced.
        namespace = parse(defaults | {"data": defaults["data"] | layout_resets})
    require(
        bool(namespace.ckpt_path) == bool(checkpoint),
        "pass --ckpt_path on the command line, not in a config file",
    )
    _reject_null_settings(parser, namespace)
    recipe = config_paths[0].stem if config_paths else "run"
    return inherit_backbone(Config(parser, namespace, recipe, checkpoint, init_checkpoint, trusted))


def find_config(name: str) -> Path:
    """Return the file `name` if it exists, or else the shipped recipe of that name."""
    path = Path(name).expanduser()
    if path.exists() and not path.is_dir():
        return path
    recipes = {recipe.stem: recipe for recipe in sorted(RECIPES.glob("*.yaml"))}
    stem = name.removeprefix("configs/").removesuffix(".yaml")
    hint = format_suggestion(path.stem, recipes) or f"; the recipes are {', '.join(recipes)}"
    require(stem in recipes, f"there is no config file or recipe {name!r}{hint}")
    return recipes[stem]


def _parse_checkpoint_flags(argv: list[str]) -> argparse.Namespace:
    """Extract the flags that determine the defaults for everything else."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, usage="this flag needs a value")
    parser.add_argument("--ckpt_path", type=Path)
    parser.add_argument("--init_from", type=Path)
    parser.add_argument("--trust", action="append", default=[])
    return parser.parse_known_args(argv)[0]


def _get_layout_resets(defaults: dict[str, Any], checkpoint: Checkpoint | None) -> dict[str, str]:
    """Return the defaults of the inherited settings that apply only to the checkpoint's own data."""
    if not checkpoint or defaults.keys() != {"model", "data"}:
        return {}
    resets = {"layout": "auto"} if defaults["data"].get("layout") == "plain" else {}
    if checkpoint.metadata.get("legacy_layout") and defaults["data"].get("group_by") == "none":
        resets["group_by"] = "auto"  # the migration set it, not the user
    return resets


def _get_init_defaults(checkpoint: Checkpoint, has_config_files: bool) -> dict[str, Any]:
    """Return the settings that a new run inherits from the checkpoint of --init_from."""
    defaults = checkpoint.model_and_data_config
    if has_config_files:  # without the groups, the generated splits could not avoid the checkpoint's
        return {"data": {"group_column": defaults["data"].get("group_column")}}
    defaults["model"]["init_args"].pop("teacher", None)
    return defaults


def _reject_null_settings(parser: LightningArgumentParser, namespace: Namespace) -> None:
    """Reject null where the default is not null. jsonargparse accepts it, and a bool would be false."""
    require(namespace.model, "model cannot be null")
    model_class = pkgutil.resolve_name(namespace.model.class_path)
    model_defaults = get_defaults(model_class) if issubclass(model_class, Classifier) else {}
    defaults = flatten_settings(parser.get_defaults().as_dict() | {"model": model_defaults})
    del defaults["trainer.check_val_every_n_epoch"]  # for which null has a meaning
    settings = flatten_settings(namespace.as_dict())
    null_names = [
        name for name, value in settings.items() if value is None and defaults.get(name) is not None
    ]
    require(not null_names, f"{format_list(null_names)} cannot be null")


def _inline_config_files(argv: list[str]) -> tuple[list[str], list[Path]]:
    """Return `argv` with each config file's name replaced by its content, and the paths of those files."""
    arguments = [part for argument in argv for part in re.split("(?<=^--config)=", argument)]
    paths = []
    for index in range(1, len(arguments)):
        if arguments[index - 1] in ("-c", "--config"):
            paths.append(find_config(arguments[index]))
            arguments[index] = _read_config_file(paths[-1])
    return arguments, paths


def _read_config_file(path: Path) -> str:
    """Read and check a YAML file. jsonargparse would use the locale's encoding, and omit the path."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        scalars = [event for event in yaml.parse(text) if isinstance(event, yaml.ScalarEvent)]
    except (UnicodeDecodeError, OSError, yaml.YAMLError) as error:
        raise InputError(f"cannot read {path} as UTF-8 YAML: {error}") from error
    require(scalars, f"{path} holds no settings")
    for key, value in pairwise(scalars):
        require(value.value or value.style, f"{key.value} has no value in {path}; set one, or remove the key")
    return text + "\n"
