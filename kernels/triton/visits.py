"""Device functions that read one row of `Visits.table`. `ops/pbp/order.py` defines the order."""

import triton
import triton.language as tl

FIELDS = tl.constexpr(7)
X, Y, WEIGHT, TOTAL, FIRST, COUNT, SEED = map(tl.constexpr, range(7))


@triton.jit
def floats(visit: tl.tensor, FIELD: tl.constexpr) -> tl.tensor:
    return tl.load(visit + FIELD).to(tl.pointer_type(tl.float32))


@triton.jit
def _scramble(key: tl.tensor) -> tl.tensor:
    key += 0x9E3779B9
    key = (key ^ (key >> 16)) * 0x21F0AAAD
    key = (key ^ (key >> 15)) * 0x735A2D97
    return key ^ (key >> 15)


@triton.jit
def shuffled(visit: tl.tensor, turn: tl.tensor, position: tl.tensor) -> tl.tensor:
    """Where the keyed permutation sends each position, which must be below the count."""
    count, seed = tl.load(visit + COUNT), tl.load(visit + SEED)
    bits = 6 + tl.sum((((count - 1) >> (6 + tl.arange(0, 32))) > 0).to(tl.uint32))
    mask = ((tl.full((), 1, tl.int64) << bits) - 1).to(tl.uint32)
    first_key = seed.to(tl.uint32) ^ _scramble(turn.to(tl.uint32))
    position, walking = position.to(tl.uint32), position < tl.where(seed < 0, 0, count)
    while tl.max(walking.to(tl.int32)) > 0:
        moved, key = position, first_key
        for _ in tl.static_range(4):
            key = _scramble(key)
            moved = (moved + key) * 0x2C1B3C6D & mask
            moved ^= moved >> (bits >> 1)
        position = tl.where(walking, moved, position)
        walking &= position.to(tl.int64) >= count
    return position.to(tl.int64)


@triton.jit
def row_at(visit: tl.tensor, position: tl.tensor) -> tl.tensor:
    """The index in `x` of a position among the network's rows, which may go round past the end."""
    row, total = tl.load(visit + FIRST) + position, tl.load(visit + TOTAL)
    return tl.where(row >= total, row - total, row)
