"""What the moment layers' matrix kernels share: operand formats, layouts and tile sizes.

A tensor core takes its left operand from registers and its right one from shared memory, where tf32 must lie with
the summed dimension contiguous. So every product has on its left a tensor as the user gave it, which is squared and
rounded in registers, and on its right a *staged* one, which an elementwise kernel has rounded, padded and laid out.
"""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

FUSING: dict[str, int] = {"enable_fp_fusion": True}
"""For every launch: Triton 3.9 warns that its successors will not fuse multiplications and additions unless asked."""


class Card(NamedTuple):
    multiprocessors: int
    shared_memory: int
    """Bytes that one program may ask for, or zero if unknown."""


class Tiles(NamedTuple):
    """Launch options for a (LEFT × DEPTH) @ (DEPTH × RIGHT) step."""

    LEFT: int
    RIGHT: int
    DEPTH: int
    num_warps: int
    num_stages: int


@functools.cache
def card(device: torch.device) -> Card:
    if device.type != "cuda":  # Triton's interpreter
        return Card(multiprocessors=4, shared_memory=0)
    properties = torch.cuda.get_device_properties(device)
    return Card(properties.multi_processor_count, getattr(properties, "shared_memory_per_block_optin", 0))


@functools.lru_cache(maxsize=1024)
def choose(left: int, right: int, splits: int, products: str, gpu: Card) -> Tiles:
    """Large tiles, which read less, where they fit and there are enough of them to occupy the card."""
    narrow = min(max(triton.next_power_of_2(right), 16), 64)
    if products == "ieee":
        return Tiles(64, narrow, 16, num_warps=4, num_stages=3)
    enough = 3 * count(left, 128) * count(right, 128) * splits >= 2 * gpu.multiprocessors
    if enough and min(left, right) > 64 and gpu.shared_memory >= 200 * 1024:
        # With more than two tensor-core instructions to a step, Triton 3.6 leaves each waiting for the last.
        return Tiles(128, 128, 32, 8, 4) if products == "bf16" else Tiles(128, 128, 16, 8, 6)
    return Tiles(64, narrow, 32, num_warps=4, num_stages=3)


def count(size: int, tile: int) -> int:
    """`triton.cdiv`, without the microseconds that it costs on the host."""
    return -(-size // tile)


def padded(size: int) -> int:
    """Triton vectorises loads only where sizes and strides are multiples of 16."""
    return count(size, 16) * 16


def empty_staged(like: Tensor, planes: int, height: int, width: int, products: str) -> Tensor:
    dtype = torch.bfloat16 if products == "bf16" else torch.float32
    return like.new_empty((planes, padded(height), padded(width)), dtype=dtype)


@triton.jit
def pad(size: tl.tensor) -> tl.tensor:
    """`padded`, on the device."""
    return (size + 15) // 16 * 16


@triton.jit
def window(
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, down: tl.tensor, across: tl.tensor, height: tl.tensor, width: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """A tile's offsets from its corner, given two strides, and which of them lie within height × width."""
    i, j = tl.arange(0, HEIGHT)[:, None], tl.arange(0, WIDTH)[None, :]
    return i.to(tl.int64) * down + j.to(tl.int64) * across, (i < height) & (j < width)


@triton.jit
def variance(log_var: tl.tensor, PRODUCTS: tl.constexpr) -> tl.tensor:
    """The GPU's fast exponential loses digits as its argument grows, so full precision takes out a power of two."""
    if PRODUCTS == "ieee":
        power = tl.floor(tl.maximum(log_var, -100.0) * 1.4426950408889634)
        var = tl.exp2(power) * tl.exp(log_var - power * 0.693359375 + power * 2.12194440e-4)  # log 2, in two parts
    else:
        var = tl.exp(log_var)
    return var


@triton.jit
def rounded(x: tl.tensor, PRODUCTS: tl.constexpr) -> tl.tensor:
    """Round to nearest, as cuBLAS does. The tensor cores would truncate tf32, which biases every sum."""
    if PRODUCTS == "bf16":
        x = x.to(tl.bfloat16)
    elif PRODUCTS == "tf32":
        power_of_two = (x.to(tl.int32, bitcast=True) & -0x800000).to(tl.float32, bitcast=True)
        x += power_of_two * 0.00048828125  # half of the last place; adding it to the bits would wrap a NaN to zero
        x = (x.to(tl.int32, bitcast=True) & -0x2000).to(tl.float32, bitcast=True)
    return x


@triton.jit
def add_product(total: tl.tensor, left: tl.tensor, staged: tl.tensor, PRODUCTS: tl.constexpr) -> tl.tensor:
    return tl.dot(rounded(left, PRODUCTS), staged, total, input_precision="ieee" if PRODUCTS == "ieee" else "tf32")
