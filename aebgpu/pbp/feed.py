"""Scaled rows on the device, in chunks, and which of them each member leaves out.

How the rows are dealt follows from the seed and the shapes alone, so a chunk is the same whether it stays on the
device or is read again in every epoch.
"""

import contextlib
import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

from aebgpu.kernels.constants import MAX_ERROR, MAX_INPUT
from aebgpu.kernels.stack import Rows
from aebgpu.ops.pbp.order import scramble
from aebgpu.pbp import arrays
from aebgpu.pbp.data import Block, Data
from aebgpu.pbp.posterior import Posterior
from aebgpu.pbp.ranks import Ranks
from aebgpu.pbp.threads import serial_torch

CHUNK_NUMBERS = 48 * 2**20
MAX_HELD_OUT = 2048
"""Rows a member leaves out. More would slow training and sharpen nothing."""
_RUN_NUMBERS = 4096  # rows go to the chunks in runs this long, so that a file is read in whole pages
_WILD_WEIGHT = 0.01


def chunk_count(data: Data) -> int:
    return math.ceil(len(data) * (data.x.shape[1] + data.y.shape[1]) / CHUNK_NUMBERS)


def deal(cards: int, hands: int, hand: int, seed: int) -> np.ndarray:
    """One hand of the numbers below `cards`, dealt in rounds that each start with a random hand.

    Every hand samples the whole range evenly, and more cards leave those already dealt where they are.
    """
    rounds = np.arange(math.ceil(cards / hands))
    dealt = rounds * hands + (hand + scramble(rounds + seed)) % hands
    return dealt[dealt < cards]


class Feed:
    """One fit's rows. The first chunk starts with the folds that the members leave out, and stays on the device.

    If `resident`, so do as many of the others as there is room for.
    """

    def __init__(
        self, data: Data, posterior: Posterior, validation_fraction: float, ranks: Ranks, resident: bool
    ) -> None:
        self._data, self._posterior, self._ranks, self._device = data, posterior, ranks, posterior.mean.device
        self._members = len(posterior.mean)
        all_rows, all_chunks = zip(*ranks.gather((len(data), chunk_count(data))), strict=True)
        self.rows, self._chunks = sum(all_rows), max(all_chunks)

        folds = [np.arange(0)]
        if validation_fraction and self.rows > 1:
            hands = max(round(min(1 / validation_fraction, 2**30)), 1 << (self.rows // MAX_HELD_OUT).bit_length())
            folds = [deal(len(data), hands, hand, posterior.seed) for hand in range(min(hands, self._members))]
        self._held_rows, self._fold_sizes = np.concatenate(folds), [len(fold) for fold in folds]
        self._resident = {0: ranks.attempt(lambda: self._load(0))}
        self._stream = torch.cuda.Stream(self._device) if self._device.type == "cuda" and self._chunks > 1 else None
        self._room = self._room_for_chunks() if resident else 1

        sizes = [len(self._resident[0][0]), *(len(self._rows_of(chunk)) for chunk in range(1, self._chunks))]
        counts = np.repeat(np.array(sizes)[:, None], self._members, axis=1)
        counts[0] -= np.resize(self._fold_sizes, self._members)
        self._counts_of_all_ranks = np.sum(ranks.gather(counts), axis=0)
        self.held_out = self._gather_held_out()
        """For each member, the rows that it leaves out, on every rank. They are parts of one table."""

    def chunks(self, turn: int) -> Iterator[tuple[list[Rows], np.ndarray]]:
        """Each chunk's rows for every member, and how many that is over all ranks. The next is read meanwhile."""
        chunk, block = 0, self._resident[0]
        if self._chunks > 1:
            key = scramble(self._posterior.seed + turn)
            with ThreadPoolExecutor(1) as reader:
                for following in sorted(range(1, self._chunks), key=lambda each: scramble(key + each)):
                    if self._stream:  # the reader may reuse the memory of the chunk before, once that is absorbed
                        self._stream.wait_stream(torch.cuda.current_stream(self._device))
                    coming = reader.submit(self._fetch, following)
                    yield self._visits(chunk, block)
                    chunk, block = following, self._ranks.attempt(coming.result)
        yield self._visits(chunk, block)

    @serial_torch()
    def _fetch(self, chunk: int) -> Block:
        if chunk in self._resident:
            return self._resident[chunk]
        with torch.cuda.stream(self._stream) if self._stream else contextlib.nullcontext():
            block = None
            with contextlib.suppress(torch.OutOfMemoryError):
                block = self._load(chunk)
            if block is None:  # not in a handler, whose traceback would hold on to the first attempt's memory
                self._resident, self._room = {0: self._resident[0]}, 1
                block = self._load(chunk)
        if self._stream:
            self._stream.synchronize()
        if len(self._resident) < self._room:
            self._resident[chunk] = block
        return block

    def _room_for_chunks(self) -> int:
        if self._stream:
            return torch.cuda.mem_get_info(self._device)[0] // 2 // (4 * CHUNK_NUMBERS)
        return 1 if arrays.is_memory_mapped(self._data.x) else self._chunks

    def _rows_of(self, chunk: int) -> np.ndarray:
        count, run = len(self._data), max(_RUN_NUMBERS // self._data.x.shape[1], 1)
        runs = deal(math.ceil(count / run), self._chunks, chunk, self._posterior.seed + 1)
        rows = (runs[:, None] * run + np.arange(min(run, count))).ravel()
        rows = rows[(rows < count) & ~np.isin(rows, self._held_rows, assume_unique=True)]
        return np.r_[self._held_rows, rows] if chunk == 0 else rows

    def _load(self, chunk: int) -> Block:
        data, in_order = self._data, self._chunks == 1 and not len(self._held_rows)
        rows = None if in_order else self._rows_of(chunk)
        count, like = len(data if rows is None else rows), self._posterior.mean
        x, y = like.new_empty(count, data.x.shape[1]), like.new_empty(count, data.y.shape[1])
        mean_weight = self._posterior.seen.weight / self._posterior.seen.rows
        weight = None if data.weight is None and mean_weight == 1 else like.new_empty(count)
        scaling = self._posterior.scaling
        for place, (inputs, raw_y, raw_weight) in data.blocks(self._device, rows, scaling.read_inputs):
            x[place] = inputs
            y[place] = scaling.targets(raw_y).clamp_(-MAX_INPUT, MAX_INPUT)
            if weight is not None:
                weight[place] = (1 if raw_weight is None else raw_weight) / mean_weight
        return x, y, _discount_wild(y, weight) if self._posterior.shape.noises else weight

    def _visits(self, chunk: int, block: Block) -> tuple[list[Rows], np.ndarray]:
        visits, total = [], len(block[0])
        for member, (start, size) in enumerate(_spans([0] if chunk else self._fold_sizes, self._members)):
            seed = scramble(scramble(self._posterior.seed + member) + chunk)
            visits.append(Rows(*block, start + size, total - size, seed))
        return visits, self._counts_of_all_ranks[chunk]

    def _gather_held_out(self) -> list[Rows]:
        (x, y, weight), held, sizes = self._resident[0], slice(len(self._held_rows)), self._fold_sizes
        x, y, weight = x[held], y[held], None if weight is None else weight[held]
        if self._ranks.distributed:
            table = torch.column_stack([x, y, x.new_ones(len(x)) if weight is None else weight])
            folds = [torch.cat(parts) for parts in zip(*self._ranks.gather(table.cpu().split(sizes)), strict=True)]
            columns = torch.cat(folds).to(self._device).split([x.shape[1], y.shape[1], 1], dim=1)
            x, y, weight = columns[0].contiguous(), columns[1].contiguous(), columns[2].flatten()
            sizes = [len(fold) for fold in folds]
        return [Rows(x, y, weight, start, size, -1) for start, size in _spans(sizes, self._members)]


def _discount_wild(y: torch.Tensor, weight: torch.Tensor | None) -> torch.Tensor | None:
    """A target MAX_ERROR standard deviations out is more likely a mistake than an event, and would swamp the noise."""
    wild = y.abs().amax(1) > MAX_ERROR
    return torch.where(wild, _WILD_WEIGHT, 1).to(y) * (1 if weight is None else weight) if wild.any() else weight


def _spans(sizes: list[int], members: int) -> list[tuple[int, int]]:
    """The start and size of each member's fold. If there are more members than folds, they share."""
    starts = np.cumsum([0, *sizes]).tolist()
    return [(starts[member % len(sizes)], sizes[member % len(sizes)]) for member in range(members)]
