"""Declares the command-line arguments of a run."""

from functools import cache
from pathlib import Path

from lightning import LightningModule, Trainer
from lightning.pytorch.cli import LightningArgumentParser

from lit_vision.config.parser import TRUST_HELP, CommandParser
from lit_vision.config.schema import RunConfig
from lit_vision.data.datamodule import ImageData
from lit_vision.modules.classifier import Classifier
from lit_vision.modules.restorable import DATA_ARGUMENTS
from lit_vision.support.plugins import find_subclasses
from lit_vision.support.settings import flatten_settings, get_init_parameters

USAGE = "%(prog)s [--config RECIPE] [--ckpt_path CKPT] [--SECTION.NAME VALUE] ..."
DESCRIPTION = (
    "--config takes a YAML file or the name of a recipe, and later files and flags override earlier ones. "
    "A setting that shows no default is null."
)
DEFAULT_MODEL = "lit_vision.ViTClassifier"
TRAINER_DEFAULTS = {"devices": 1, "num_sanity_val_steps": 0}
PYTHON_ONLY_DATA_ARGUMENTS = {"worker_init_fn"}


def add_run_arguments(
    parser: CommandParser, default_model: str = DEFAULT_MODEL, trainer_class: type[Trainer] = Trainer
) -> None:
    parser.add_argument(
        "--ckpt_path", help="A checkpoint or a run directory. Its settings become the defaults."
    )
    parser.add_argument("--run_dir", help="The run directory, instead of runs/RECIPE/TIME.")
    parser.add_argument("--trust", metavar="MODULE", help=TRUST_HELP)
    parser.add_class_arguments(RunConfig, instantiate=False)

    find_subclasses(Classifier)  # importing them lets --model take their short names
    parser.add_subclass_arguments(
        LightningModule,
        "model",
        skip=set(DATA_ARGUMENTS),
        instantiate=False,
        fail_untyped=False,
        default={"class_path": default_model},
        help="A classifier's name, or the import path of any LightningModule. Their settings come last.",
    )
    parser.extra_help = _format_model_help
    parser.add_class_arguments(ImageData, "data", skip=PYTHON_ONLY_DATA_ARGUMENTS, instantiate=False)
    parser.add_optimizer_args()
    parser.add_lr_scheduler_args()
    parser.add_lightning_class_args(trainer_class, "trainer")
    parser.set_defaults({f"trainer.{name}": value for name, value in TRAINER_DEFAULTS.items()})


def add_report_arguments(parser: LightningArgumentParser) -> None:
    parser.add_argument("--output", type=Path, help="Also write a report to this HTML file.")
    parser.add_argument(
        "--overwrite", type=bool, help="Replace it even if edited or not written by this command."
    )


@cache
def get_run_parser(command: str) -> CommandParser:
    """Return the parser for a command that takes the settings of a run without running `VisionCLI`."""
    parser = CommandParser(prog=f"lit-vision {command}", usage=USAGE, description=DESCRIPTION)
    parser.add_argument("-c", "--config", action="config", help="A YAML file or a recipe.")
    add_run_arguments(parser)
    return parser


def get_flag_suggestions(parser: LightningArgumentParser) -> dict[str, str]:
    """Return each setting's full name, by its last part."""
    suggestions = {
        name: f"model.{name}, of {cls.__name__}"
        for cls in find_subclasses(Classifier)
        for name in get_init_parameters(cls)
    }
    flags = flatten_settings(parser.get_defaults().as_dict())
    return suggestions | {flag.rpartition(".")[2]: flag for flag in flags}


def build_model_parsers() -> dict[type[Classifier], CommandParser]:
    """Return a parser of the settings that each classifier adds, with `Classifier` itself first."""
    parsers = {}
    for cls in sorted(find_subclasses(Classifier), key=lambda cls: cls is not Classifier):
        inherited = set() if cls is Classifier else set(get_init_parameters(Classifier))
        parser = CommandParser(add_help=False, usage="")
        parser.add_class_arguments(
            cls, "model", skip=inherited | DATA_ARGUMENTS, as_group=False, fail_untyped=False
        )
        parsers[cls] = parser
    return parsers


def _format_model_help() -> str:
    """List the settings of each classifier, which jsonargparse shows only for --model.help."""
    sections = []
    for cls, parser in build_model_parsers().items():
        title = "every classifier" if cls is Classifier else cls.__name__
        sections.append(f"\nSettings of {title}:{parser.format_help().partition('options:')[2]}")
    return "".join(sections)
