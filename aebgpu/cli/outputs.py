"""Refusing, before any work is done, an output that cannot or must not be written."""

import os
from collections.abc import Callable
from pathlib import Path

import safetensors


def is_model(path: Path) -> bool:
    try:
        return (safetensors.safe_open(path, "np").metadata() or {}).get("format") == "aebgpu"
    except safetensors.SafetensorError:
        return False


def check_output(path: Path | None, *inputs: Path, replaces: Callable = lambda path: not is_model(path)) -> None:
    """A file with content must be one that the output `replaces`, which by default is any but a model."""
    if path and not os.access(path.resolve().parent, os.W_OK):
        raise ValueError(f"Cannot write {path}: its folder is missing or read-only.")
    if path is None or not path.exists():
        return
    if any(path.samefile(source) for source in inputs):
        raise ValueError(f"{path} is an input of this command. Choose another name for the output.")
    if not path.is_file() or not os.access(path, os.W_OK):
        raise ValueError(f"{path} is read-only, a folder or a device. Choose another name for the output.")
    if path.stat().st_size and not replaces(path):
        raise ValueError(f"{path} holds another kind of file. Remove it, or choose another name for the output.")
