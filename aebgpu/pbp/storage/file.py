"""One safetensors file, with everything that is not a tensor as JSON in its header, and a checksum of both."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors
import safetensors.numpy
from torch import Tensor

from aebgpu.files import replacing
from aebgpu.pbp.model import Model
from aebgpu.pbp.storage import fields, version1

FORMAT = "aebgpu"
VERSION = "2"
_MOST_HEADER_BYTES = 99_000_000  # safetensors allows 100 MB, with its list of the tensors
FilePath = str | os.PathLike[str]


class Contents(NamedTuple):
    model: Model
    description: dict[str, Any]
    """The estimator's parameters and other attributes."""
    training: dict[str, Tensor]
    """A checkpoint's state of training; empty in other files."""


def write(path: FilePath, contents: Contents) -> None:
    tensors: dict[str, Tensor] = {}
    tree = {"model": fields.of_model(contents.model), "training": contents.training}
    header = as_json(_without_tensors(tree, "", tensors) | {"description": contents.description})
    metadata = {"format": FORMAT, "version": VERSION, "model": header, "sha256": _checksum(header, tensors)}
    if (size := len(json.dumps(metadata))) > _MOST_HEADER_BYTES:
        raise ValueError(
            f"Cannot write {path}: the names of the categories and the annotations take {size / 1e6:.0f} MB, but the "
            f"limit is {_MOST_HEADER_BYTES / 1e6:.0f} MB. Drop columns of long texts, or shorten the annotations."
        )
    arrays = {name: tensor.numpy() for name, tensor in tensors.items()}  # tensors that share memory would be refused
    with replacing(path) as file:
        file.write(safetensors.numpy.save(arrays, metadata))


def read(path: FilePath) -> Contents:
    metadata, tensors = _open(path)
    if metadata.get("format") != FORMAT:
        raise ValueError(f"{path} is a safetensors file, but not an aebgpu model. Load a file written by model.save().")
    if (version := metadata.get("version")) not in ("1", VERSION):
        raise ValueError(f"{path} has format version {version}, and this aebgpu reads up to {VERSION}. Upgrade aebgpu.")
    try:
        header = json.loads(metadata["model"])
        if version == "1":
            tree = version1.upgraded(header, tensors)
        elif metadata["sha256"] != _checksum(metadata["model"], tensors):
            raise ValueError("its checksum does not match")
        else:
            tree = header | {part: _with_tensors(header[part], tensors) for part in ("model", "training")}
        return Contents(fields.to_model(tree["model"]), tree["description"], tree["training"])
    except (KeyError, TypeError, ValueError, IndexError, AttributeError, RuntimeError) as error:
        raise damaged(path, error) from None


def damaged(path: FilePath, cause: Exception) -> ValueError:
    return ValueError(f"{path} is damaged ({type(cause).__name__}: {cause}). Restore it from a copy, or fit again.")


def as_json(value: Any) -> str:
    return json.dumps(value, default=_plain)


def _open(path: FilePath) -> tuple[dict[str, str], dict[str, Tensor]]:
    if not Path(path).is_file():
        raise FileNotFoundError(f"There is no model file at {path}.")
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            names = file.keys() if metadata.get("format") == FORMAT else []
            return metadata, {name: file.get_tensor(name).clone() for name in names}  # a copy outlives the file
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"{path} is truncated or is not a safetensors file ({error}). Load a whole file written by model.save()."
        ) from None


def _checksum(header: str, tensors: dict[str, Tensor]) -> str:
    digest = hashlib.sha256(header.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.numpy().ravel().data)
    return digest.hexdigest()


def _without_tensors(tree: Any, name: str, tensors: dict[str, Tensor]) -> Any:
    """Each tensor goes to `tensors` under its dotted path, and leaves {"tensor": path} in its place."""
    if isinstance(tree, Tensor):
        tensors[name] = tree.detach().cpu().contiguous()
        return {"tensor": name}
    if isinstance(tree, dict):
        return {key: _without_tensors(part, f"{name}.{key}".lstrip("."), tensors) for key, part in tree.items()}
    if isinstance(tree, list) and tree and isinstance(tree[0], dict):
        return [_without_tensors(part, f"{name}.{index}", tensors) for index, part in enumerate(tree)]
    return tree


def _with_tensors(tree: Any, tensors: dict[str, Tensor]) -> Any:
    if isinstance(tree, dict):
        if tree.keys() == {"tensor"}:
            return tensors[tree["tensor"]]
        return {key: _with_tensors(part, tensors) for key, part in tree.items()}
    if isinstance(tree, list) and tree and isinstance(tree[0], dict):
        return [_with_tensors(part, tensors) for part in tree]
    return tree


def _plain(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, range):
        return list(value)
    raise TypeError(f"A model file holds only numbers, text, lists and dicts, not {value!r}.")
