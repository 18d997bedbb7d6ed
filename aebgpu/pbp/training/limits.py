"""Refusing a model that is too large, before it is made."""

import torch

from aebgpu import memory
from aebgpu.kernels.stack import Shape
from aebgpu.pbp.training.feed import free_bytes
from aebgpu.pbp.training.settings import Settings

MAX_OUTPUTS = 1024
MAX_WEIGHTS = 2**26
MAX_TOTAL_WEIGHTS = 2**29
_BYTES_A_WEIGHT = 56
_BYTES_A_REFINED_WEIGHT = 120


def check_limits(shapes: list[Shape], members: int) -> None:
    largest = max(shape.weights for shape in shapes)
    total = members * sum(shape.weights for shape in shapes)
    for what, size, limit, cure in (
        ("outputs", shapes[0].sizes[-1], MAX_OUTPUTS, "Fit fewer targets or classes at a time"),
        ("weights in a network", largest, MAX_WEIGHTS, "Use fewer features or smaller hidden_layer_sizes"),
        ("weights in all", total, MAX_TOTAL_WEIGHTS, "Lower n_estimators"),
    ):
        if size > limit:
            raise ValueError(f"This model would have {size:,} {what}, but the limit is {limit:,}. {cure}.")


def check_memory(
    shapes: list[Shape], members: int, settings: Settings, chunk_numbers: int, device: torch.device
) -> None:
    weights = members * sum(shape.weights for shape in shapes)
    needed = (_BYTES_A_REFINED_WEIGHT if settings.refine_prior else _BYTES_A_WEIGHT) * weights + 4 * chunk_numbers
    if needed < 2**26:  # too little to be worth asking
        return
    free = free_bytes(device) if device.type == "cuda" else memory.available_bytes()
    if needed > free:
        raise MemoryError(
            f"Training {weights:,} weights needs about {needed / 1e9:.1f} GB, but {device} has {free / 1e9:.1f} GB "
            "free. Lower n_estimators or hidden_layer_sizes, or use fewer columns."
        )
