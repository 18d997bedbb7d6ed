"""Encoded rows on the device, a chunk at a time.

How the rows are dealt follows from the seed and the shapes alone. Only the first chunk stays encoded, so ramps and
flags do not multiply the memory for the rows.
"""

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from aebgpu.kernels.cpu.threads import submit
from aebgpu.kernels.stack import Rows
from aebgpu.ops.pbp.encode import encode
from aebgpu.ops.pbp.order import scramble
from aebgpu.pbp.inputs import arrays
from aebgpu.pbp.model import Model
from aebgpu.pbp.threads import serial_torch, side_stream
from aebgpu.pbp.training.data import Block, Data
from aebgpu.pbp.training.folds import deal, folds
from aebgpu.pbp.training.ranks import Ranks

CHUNK_NUMBERS = 2**24
_DENSITY_ROWS = 64
_RUN_NUMBERS = 4096  # rows go to the chunks in runs this long, so that a file is read in whole pages


def chunk_count(data: Data, model: Model) -> int:
    return math.ceil(len(data) * (model.scaling.encoding.width + data.y.shape[1]) / CHUNK_NUMBERS)


class Encoded:
    """Rows as the kernels take them. The first of them may be the folds that the members leave out."""

    def __init__(self, inputs: Tensor, targets: Tensor, weight: Tensor | None, fold_sizes: list[int]) -> None:
        self.inputs = inputs
        self.targets = targets
        self.weight = weight
        self.fold_sizes = fold_sizes
        self._narrowed = {inputs.shape[1]: inputs}

    @classmethod
    def of(cls, block: Block, model: Model, fold_sizes: list[int]) -> "Encoded":
        inputs, _ = encode(model.columns.features(block.own, block.tally_folds), model.scaling.encoding)
        targets = model.likelihood.targets(block.y).float()
        if block.weight is None and model.mass.unit == 1:
            return cls(inputs, targets, None, fold_sizes)
        weight = torch.ones_like(block.y[:, 0]) if block.weight is None else block.weight
        return cls(inputs, targets, (weight / model.mass.unit).float(), fold_sizes)

    @classmethod
    def joined(cls, parts: Sequence["Encoded"], fold_sizes: list[int]) -> "Encoded":
        inputs, targets, weights = zip(*((part.inputs, part.targets, part.weights) for part in parts), strict=True)
        return cls(torch.cat(inputs), torch.cat(targets), torch.cat(weights), fold_sizes)

    def part(self, rows: slice, fold_sizes: list[int] | None = None) -> "Encoded":
        return Encoded(self.inputs[rows], self.targets[rows], self.weights[rows], fold_sizes or [0])

    def to(self, device: torch.device) -> "Encoded":
        """A copy, which unlike a part takes no other rows with it to another process."""
        inputs, targets, weights = (each.to(device, copy=True) for each in (self.inputs, self.targets, self.weights))
        return Encoded(inputs, targets, weights, self.fold_sizes)

    def __len__(self) -> int:
        return len(self.inputs)

    @property
    def weights(self) -> Tensor:
        return self.inputs.new_ones(len(self)) if self.weight is None else self.weight

    def density(self, width: int) -> float:
        """The share of the first `width` inputs that a CPU's sweep visits: not zero in a row or the one before."""
        is_set = self.inputs.numpy()[:_DENSITY_ROWS, :width] != 0
        return float((is_set | np.roll(is_set, 1, 0)).sum() / max(is_set.size, 1))

    def folds(self, members: int) -> list[slice]:
        """Each member's."""
        ends = np.cumsum(self.fold_sizes).tolist()
        spans = [slice(end - size, end) for size, end in zip(self.fold_sizes, ends, strict=True)]
        return [spans[member % len(spans)] for member in range(members)]

    def rows(self, width: int, first: int, count: int, seed: int) -> Rows:
        """For a network that reads the first `width` inputs."""
        if width not in self._narrowed:
            self._narrowed[width] = self.inputs[:, :width].contiguous()
        return Rows(self._narrowed[width], self.targets, self.weight, first, count, seed)

    def left_out(self, width: int, members: int) -> list[Rows]:
        return [self.rows(width, fold.start, fold.stop - fold.start, -1) for fold in self.folds(members)]


class Chunk:
    def __init__(self, encoded: Encoded, index: int, seed: int, counts: np.ndarray) -> None:
        self.encoded = encoded
        self.counts = counts
        """How many rows each member learns from, over all ranks."""
        self._seeds = [scramble(scramble(seed + member) + index) for member in range(len(counts))]

    def rows(self, width: int) -> list[Rows]:
        """Each member's: from the end of its fold, round to its start."""
        encoded = self.encoded
        rows = []
        for fold, seed in zip(encoded.folds(len(self._seeds)), self._seeds, strict=True):
            count = len(encoded) - (fold.stop - fold.start)
            rows.append(encoded.rows(width, fold.stop, count, seed))
        return rows


class Feed:
    """One fit's rows. If `resident`, a GPU keeps as many chunks of raw rows as half of its free memory holds."""

    def __init__(self, data: Data, model: Model, validation_fraction: float, ranks: Ranks, resident: bool) -> None:
        self._data = data
        self._model = model
        self._ranks = ranks
        members = model.ensemble.members
        all_rows, all_chunks = zip(*ranks.gather((len(data), chunk_count(data, model))), strict=True)
        self.chunk_count = max(all_chunks)
        self.rows_a_unit = max(ranks.gather(data.rows_a_unit))

        own_folds = folds(data, sum(all_rows), validation_fraction, members, model.seed, ranks.distributed)
        fold_sizes = [len(fold) for fold in own_folds]
        self._held_rows = np.concatenate(own_folds)
        first = ranks.attempt(lambda: Encoded.of(self._load(0), model, fold_sizes))

        sizes = [len(first), *(len(self._rows_of(chunk)) for chunk in range(1, self.chunk_count))]
        counts = np.repeat(np.array(sizes)[:, None], members, axis=1)
        counts[0] -= np.resize(fold_sizes, members)
        self._counts = np.sum(ranks.gather(counts), axis=0)
        self.first = Chunk(first, 0, model.seed, self._counts[0])
        self.held_out = self.sample(0)
        """The folds of every rank."""

        streams = model.device.type == "cuda" and self.chunk_count > 1
        self._stream = side_stream(model.device, "feed") if streams else None
        self._resident: dict[int, Block] = {}
        self._room = self._room_for_chunks() if streams and resident else 0

    def chunks(self, turn: int) -> Iterator[Chunk]:
        """While each is in use, the next one is read."""
        chunk = self.first
        if self.chunk_count > 1:
            key = scramble(self._model.seed + turn)
            with ThreadPoolExecutor(1) as reader:
                for index in sorted(range(1, self.chunk_count), key=lambda each: scramble(key + each)):
                    if self._stream:  # the reader may reuse the memory of the chunk before, once that is encoded
                        self._stream.wait_stream(torch.cuda.current_stream(self._model.device))
                    coming = submit(reader, functools.partial(self._fetch, index))
                    yield chunk
                    del chunk
                    block = self._ranks.attempt(coming.result)
                    chunk = Chunk(Encoded.of(block, self._model, [0]), index, self._model.seed, self._counts[index])
        yield chunk

    def sample(self, others: int) -> Encoded:
        """The folds, and after them about so many `others` of the first chunk's rows, from all ranks."""
        first = self.first.encoded
        held = sum(first.fold_sizes)
        wanted = others // self._ranks.count
        rest = slice(0)
        if wanted:
            stride = math.ceil((len(first) - held) / wanted)
            rest = slice(held, None, max(stride, 1))
        if not self._ranks.distributed:
            folded = first.part(slice(held), first.fold_sizes)
            return Encoded.joined([folded, first.part(rest)], first.fold_sizes) if wanted else folded
        spans = [*first.folds(len(first.fold_sizes)), rest]
        by_rank = self._ranks.gather([first.part(span).to(arrays.CPU) for span in spans])
        by_span = list(zip(*by_rank, strict=True))
        sizes = [sum(map(len, parts)) for parts in by_span[:-1]]
        return Encoded.joined([part for parts in by_span for part in parts], sizes).to(self._model.device)

    @serial_torch()
    def _fetch(self, chunk: int) -> Block:
        if chunk in self._resident:
            return self._resident[chunk]
        if self._stream is None:
            return self._load(chunk)
        with torch.cuda.device(self._model.device), torch.cuda.stream(self._stream):
            block = None
            with contextlib.suppress(torch.OutOfMemoryError):
                block = self._load(chunk)
            if block is None:  # not in a handler, whose traceback would hold on to the first attempt's memory
                self._resident.clear()
                self._room = 0
                block = self._load(chunk)
        self._stream.synchronize()
        if len(self._resident) < self._room:
            self._resident[chunk] = block
        return block

    def _room_for_chunks(self) -> int:
        chunk_bytes = 8 * (self._data.table.shape[1] + self._data.y.shape[1]) * len(self._data) // self.chunk_count
        return free_bytes(self._model.device) // 2 // max(chunk_bytes, 1)

    def _rows_of(self, chunk: int) -> np.ndarray:
        count = len(self._data)
        run = max(_RUN_NUMBERS // self._data.table.shape[1], 1)
        runs = deal(math.ceil(count / run), self.chunk_count, chunk, self._model.seed + 1)
        rows = (runs[:, None] * run + np.arange(min(run, count))).ravel()
        rows = rows[(rows < count) & ~np.isin(rows, self._held_rows, assume_unique=True)]
        return np.r_[self._held_rows, rows] if chunk == 0 else rows

    def _load(self, chunk: int) -> Block:
        in_order = self.chunk_count == 1 and not len(self._held_rows)
        return self._data.read(slice(None) if in_order else self._rows_of(chunk), self._model.device)


def free_bytes(gpu: torch.device) -> int:
    """What torch holds in its cache is free to it too."""
    return torch.cuda.mem_get_info(gpu)[0] + torch.cuda.memory_reserved(gpu) - torch.cuda.memory_allocated(gpu)
