"""Row order: a keyed permutation, computed one position at a time."""

from typing import Any

from aebgpu.kernels.cpu.jit import device_function

_WORD = 0xFFFFFFFF


@device_function
def _scramble(key: int) -> int:
    key = (key + 0x9E3779B9) & _WORD
    key = (key ^ (key >> 16)) * 0x21F0AAAD & _WORD
    key = (key ^ (key >> 15)) * 0x735A2D97 & _WORD
    return key ^ (key >> 15)


@device_function
def start_order(visit: Any, turn: int) -> Any:
    """What `row_at` needs, from one row of the table of visits."""
    total, first, count, seed = visit[3], visit[4], visit[5], visit[6]
    bits = 6
    while 1 << bits < count:
        bits += 1
    key = _scramble(seed ^ _scramble(turn))
    second = _scramble(key)
    third = _scramble(second)
    return total, first, count, seed >= 0, bits, (key, second, third, _scramble(third))


@device_function
def row_at(order: Any, position: int) -> int:
    total, first, count, shuffled, bits, keys = order
    while shuffled:
        for key in keys:
            position = (position + key) * 0x2C1B3C6D & ((1 << bits) - 1)
            position ^= position >> (bits // 2)
        shuffled = position >= count
    row = first + position
    return row - total if row >= total else row
