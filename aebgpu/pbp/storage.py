"""The model file: one safetensors file, with everything that is not a tensor as JSON in its header."""

import json
import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors
import safetensors.torch
import torch
from torch import Tensor

from aebgpu.files import replacing
from aebgpu.kernels.stack import KINDS, Shape
from aebgpu.pbp.posterior import Posterior
from aebgpu.pbp.scaling import Scaling, Statistics

FORMAT, VERSION = "aebgpu", 1
FilePath = str | os.PathLike[str]


class Contents(NamedTuple):
    posterior: Posterior
    description: dict[str, Any]
    """The estimator's class, parameters and other attributes."""
    training: dict[str, Tensor]
    """A checkpoint's state of training; empty in other files."""


def write(path: FilePath, contents: Contents) -> None:
    posterior = contents.posterior
    entries = {f"training.{name}": value for name, value in contents.training.items()}
    for prefix, record in (("posterior", posterior), ("scaling", posterior.scaling), ("seen", posterior.seen)):
        entries |= {f"{prefix}.{name}": value for name, value in vars(record).items()}
    tensors = {name: value.cpu().contiguous().clone() for name, value in entries.items() if isinstance(value, Tensor)}
    numbers = {name: value for name, value in entries.items() if isinstance(value, int | float)}
    header = {
        "sizes": posterior.shape.sizes,
        "likelihood": posterior.shape.likelihood.name,
        "numbers": numbers,
        "description": contents.description,
    }
    metadata = {"format": FORMAT, "version": str(VERSION), "model": json.dumps(header, default=_plain)}
    with replacing(path) as draft:
        draft.write_bytes(safetensors.torch.save(tensors, metadata))


def read(path: FilePath) -> Contents:
    if not Path(path).is_file():
        raise FileNotFoundError(f"There is no model file at {path}.")
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            names = file.keys() if metadata.get("format") == FORMAT else []
            tensors = {name: file.get_tensor(name).clone() for name in names}  # a copy outlives the file
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"{path} is truncated or is not a safetensors file ({error}). Load a whole file written by model.save()."
        ) from None
    if metadata.get("format") != FORMAT:
        raise ValueError(f"{path} is a safetensors file, but not an aebgpu model. Load a file written by model.save().")
    if metadata.get("version") != str(VERSION):
        raise ValueError(
            f"{path} has format version {metadata.get('version')}, and this aebgpu reads {VERSION}. Upgrade aebgpu."
        )
    try:
        return _parse(json.loads(metadata["model"]), tensors)
    except (KeyError, TypeError, ValueError, IndexError, AttributeError) as error:
        raise damaged(path, error) from None


def damaged(path: FilePath, cause: Exception) -> ValueError:
    return ValueError(f"{path} is damaged ({type(cause).__name__}: {cause}). Restore it from a copy, or fit again.")


def _parse(header: dict[str, Any], tensors: dict[str, Tensor]) -> Contents:
    def section(prefix: str) -> dict[str, Any]:
        entries = (header["numbers"] | tensors).items()
        return {name.removeprefix(prefix): value for name, value in entries if name.startswith(prefix)}

    posterior = Posterior(
        shape=Shape(tuple(header["sizes"]), {kind.name: kind for kind in KINDS}[header["likelihood"]]),
        scaling=Scaling(**section("scaling.")),
        seen=Statistics(**section("seen.")),
        **section("posterior."),
    )
    _check(posterior)
    return Contents(posterior, header["description"], section("training."))


def _check(posterior: Posterior) -> None:
    """The kernels trust these shapes."""
    shape, members = posterior.shape, len(posterior.mean)
    d, weights, targets = shape.sizes[0], shape.weights, shape.targets
    if len(shape.sizes) < 3 or not all(type(size) is int and size > 0 for size in (*shape.sizes, members)):
        raise ValueError(f"the layer sizes are {shape.sizes}")
    allowed: dict[str, list[tuple[int, ...]]] = {
        **{name: [(members, weights)] for name in ("mean", "var")},
        **{name: [(d,)] for name in ("x_shift", "x_factor", "x_mean")},
        **{name: [(targets,)] for name in ("spread", "y_shift", "y_scale", "y_mean", "y_scatter")},
        "noise": [(members, shape.noises, 2)],
        "prior": [(members, 2)],
        "factors": [(members, 3, weights), (members, 3, 0)],
        "tail": [(shape.noises,)],
        "whitener": [(d, d), (0, 0)],
        "x_scatter": [(d, d), (d,)],
    }
    values = vars(posterior) | vars(posterior.scaling) | vars(posterior.seen)
    for name, shapes in allowed.items():
        value, dtype = values[name], torch.float32 if name in ("mean", "var") else torch.float64
        if value.shape not in shapes or value.dtype != dtype:
            raise ValueError(f"{name} is {value.dtype} of shape {tuple(value.shape)}")
    if not (posterior.mean.isfinite().all() and (posterior.var > 0).all() and (posterior.noise > 0).all()):
        raise ValueError("a mean is not finite, or a variance is not positive")


def _plain(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, range):
        return list(value)
    raise TypeError(f"A model file holds only numbers, text, lists and dicts, not {value!r}.")
