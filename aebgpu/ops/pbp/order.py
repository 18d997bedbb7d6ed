"""Row order: a permutation keyed by a seed and a turn, which a kernel computes one position at a time."""

from typing import Any

import torch

from aebgpu.kernels.stack import Rows

_WORD = 0xFFFFFFFF


def scramble(key: Any) -> Any:
    """A 32-bit hash of an integer, or of each element of an int64 array."""
    key = (key + 0x9E3779B9) & _WORD
    key = (key ^ (key >> 16)) * 0x21F0AAAD & _WORD
    key = (key ^ (key >> 15)) * 0x735A2D97 & _WORD
    return key ^ (key >> 15)


def row_order(rows: Rows, turn: int) -> torch.Tensor:
    """The index of each row that `rows` visits, in the order of that turn.

    Four keyed rounds permute the integers below a power of two, and repeat on any that lands past the count.
    """
    positions = torch.arange(rows.count)
    bits = max((rows.count - 1).bit_length(), 6)
    walking = torch.full((rows.count,), rows.seed >= 0)
    while walking.any():
        moved, key = positions[walking], rows.seed ^ scramble(turn)
        for _ in range(4):
            key = scramble(key)
            moved = (moved + key) * 0x2C1B3C6D & ((1 << bits) - 1)
            moved ^= moved >> (bits // 2)
        positions[walking] = moved
        walking = positions >= rows.count
    return (rows.first + positions) % max(len(rows.x), 1)
