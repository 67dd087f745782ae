"""The form in which configs store the paths of weights and checkpoints."""

from pathlib import Path


def resolve_weights_path(path: str | Path) -> str:
    """Make `path` absolute and follow symbolic links, except a final link whose name selects the format.

    The suffix selects a file's reader, and the Hugging Face cache links to files without one.
    `Checkpoint.read` recognizes a `checkpoints` directory by its name.
    """
    path = Path(path).expanduser()
    target = path.resolve()
    if path.is_symlink() and (path.suffix != target.suffix or path.name == "checkpoints"):
        return str(path.parent.resolve() / path.name)
    return str(target)
