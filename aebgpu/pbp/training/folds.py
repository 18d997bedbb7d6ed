"""Which rows each member leaves out. Those of one group or date, or that are copies of one row, go together."""

import math
import zlib
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from aebgpu.ops.pbp.order import scramble
from aebgpu.pbp.inputs import arrays
from aebgpu.pbp.inputs.categories import spelling
from aebgpu.pbp.inputs.columns import Columns
from aebgpu.pbp.inputs.frames import coded
from aebgpu.pbp.inputs.kinds import Date
from aebgpu.pbp.training.data import Data

MAX_HELD_OUT = 2048
"""Rows a member leaves out. More would slow training and sharpen nothing."""
_FEWEST_DATES = 32
_MOST_COPIES = 10  # or a hundredth of the rows


def deal(cards: int, hands: int, hand: int, seed: int) -> np.ndarray:
    """One hand of the numbers below `cards`, dealt in rounds that each start with a random hand.

    Every hand samples the whole range evenly, and more cards leave those already dealt where they are.
    """
    rounds = np.arange(math.ceil(cards / hands))
    dealt = rounds * hands + (hand + scramble(rounds + seed)) % hands
    return dealt[dealt < cards]


def folds(data: Data, all_rows: int, fraction: float, members: int, seed: int, distributed: bool) -> list[np.ndarray]:
    """This rank's rows in each fold. If there are fewer folds than members, they share."""
    if not fraction or all_rows == 1:
        return [np.arange(0)]
    hands = max(round(min(1 / fraction, 2**30)), 1 << (all_rows // MAX_HELD_OUT).bit_length())
    if data.units is None:
        return [deal(len(data), hands, hand, seed) for hand in range(min(hands, members))]
    if distributed:  # a unit may have rows on several ranks, so its key alone decides
        hand_of_row = scramble(scramble(data.units) + seed) % hands
        return [np.flatnonzero(hand_of_row == hand) for hand in range(min(hands, members))]
    _, first_rows, units = np.unique(data.units, return_index=True, return_inverse=True)
    cards = first_rows.argsort().argsort()[units]
    hands = min(hands, len(first_rows))
    return [
        np.flatnonzero(np.isin(cards, deal(len(first_rows), hands, hand, seed))) for hand in range(min(hands, members))
    ]


def units_of_groups(groups: Any, rows: int) -> np.ndarray:
    """A key for each row's group that is the same on every rank."""
    labels = np.asarray(arrays.on_host(groups))
    if labels.shape not in ((rows,), (rows, 1)):
        raise ValueError(f"groups has shape {labels.shape}, but X has {rows} rows. Give one group a row.")
    places, distinct, _ = coded(labels.ravel())
    names = [spelling(label) for label in distinct]
    if "" in names:
        raise ValueError(f"groups has a gap in row {np.argmax(places == names.index(''))}. Give every row a group.")
    return np.array([zlib.crc32(name.encode()) for name in names])[places]


def units_of_dates(data: Data, columns: Columns) -> np.ndarray | None:
    """A key that the rows of one date share, if there are many dates and they repeat. New rows will have new dates."""
    for place in (place for place, column in enumerate(columns.used) if isinstance(column, Date)):
        days = data.kept(data.table[:, place])
        if _FEWEST_DATES <= len(np.unique(days)) <= len(days) / 2:
            return np.where(np.isnan(days), -np.arange(len(days)), _hashes(torch.tensor(days)[:, None]))
    return None


def units_of_copies(data: Data) -> np.ndarray | None:
    """A key that copies of a row share, or None if there are no copies.

    Where the same inputs come with other targets, or very often, new rows will repeat them too. Those are no copies.
    """
    by_y = _all_hashes((arrays.take(data.y, rows) for rows in arrays.blocks(*data.y.shape)), len(data))
    if (np.diff(np.sort(by_y)) != 0).all():
        return None
    by_x = _all_hashes((block.own for block in data.blocks(arrays.device_of(data.table) or arrays.CPU)), len(data))
    if (np.diff(np.sort(by_x)) != 0).all():
        return None
    _, first_rows, kinds, counts = np.unique(by_x, return_index=True, return_inverse=True, return_counts=True)
    is_mixed = np.bincount(kinds, by_y != by_y[first_rows][kinds]) > 0
    is_copy = ((counts > 1) & (counts <= max(_MOST_COPIES, len(data) // 100)) & ~is_mixed)[kinds]
    return np.where(is_copy, by_x, by_x + np.arange(len(data))) if is_copy.any() else None


def _all_hashes(blocks: Iterable[torch.Tensor], rows: int) -> np.ndarray:
    """Into one array, since a small one kept for each block would pin the heap between the blocks' large ones."""
    hashes = np.empty(rows, np.int64)
    start = 0
    for block in blocks:
        hashes[start : start + len(block)] = _hashes(block)
        start += len(block)
    return hashes


def _hashes(rows: torch.Tensor) -> np.ndarray:
    bits = rows.view(torch.int32).long() if rows.dtype == torch.float32 else rows.view(torch.int64)
    odd = torch.from_numpy(np.random.default_rng(0).integers(2**62, size=rows.shape[1]) * 2 + 1).to(rows.device)
    mixed = (bits ^ (bits >> 31)) * odd
    return (mixed ^ (mixed >> 29)).sum(1).cpu().numpy()
