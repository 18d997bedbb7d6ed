"""What a backward pass leaves behind for `optim.ADF`, which needs each row's gradient and not only their sum.

A module knows its place on a tape by a number, since a number is all that a compiled graph can hold.
"""

import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel


class Entry(NamedTuple):
    values: list[Any]
    """What the module noted in the forward pass."""
    gradients: list[Tensor]
    """The loss's derivatives by the module's outputs."""


class Tape:
    def __init__(self) -> None:
        self.entries: dict[int, Entry] = {}
        """By key, in the order of the backward pass."""
        self.repeated: list[int] = []
        self.process_group: torch.distributed.ProcessGroup | None = None

    def clear(self) -> None:
        self.entries = {}
        self.repeated = []


_tapes: dict[int, Tape] = {}
_keys = itertools.count(1)


def open_key(tape: Tape) -> int:
    key = next(_keys)
    _tapes[key] = tape
    return key


def close_key(key: int) -> None:
    del _tapes[key]


@torch.compiler.assume_constant_result
def note_ranks(key: int) -> bool:
    """Called in a forward pass, which is when DistributedDataParallel shows itself. A compiler runs it as it traces."""
    if wrapper := DistributedDataParallel._get_active_ddp_module():
        _tapes[key].process_group = wrapper.process_group
    return True


def write(key: int, values: list[Tensor | None], gradients: list[Tensor]) -> list[Tensor]:
    """Called in a backward pass, which must go on with the result in place of `gradients`, or a compiler drops it."""
    if torch.compiler.is_compiling():
        return torch.ops.aebgpu.write_tape(gradients, values, key)
    _store(key, Entry(values, gradients))
    return gradients


def _store(key: int, entry: Entry) -> None:
    if tape := _tapes.get(key):
        if key in tape.entries:
            tape.repeated.append(key)
        tape.entries[key] = entry


torch.library.define(
    "aebgpu::write_tape",
    "(Tensor[] gradients, Tensor?[] values, int key) -> Tensor[]",
    tags=[torch.Tag.cudagraph_unsafe],  # a replay would not run the Python
)


@torch.library.impl("aebgpu::write_tape", "default")
def _write_copies(gradients: list[Tensor], values: list[Tensor | None], key: int) -> list[Tensor]:
    """A compiled graph reuses the memory of whatever it has finished with."""
    _store(key, Entry([None if value is None else value.clone() for value in values], _copies(gradients)))
    return _copies(gradients)


@torch.library.register_fake("aebgpu::write_tape")
def _copies(gradients: list[Tensor], *_: Any) -> list[Tensor]:
    return [gradient.clone(memory_format=torch.contiguous_format) for gradient in gradients]


def tap(key: int, out_mean: Tensor, out_var: Tensor, x: Tensor, var: Tensor | None) -> tuple[Tensor, Tensor]:
    """A layer's output, such that its gradients go on the tape along with the input and the output's variance."""
    note_ranks(key)
    return _Tap.apply(out_mean, out_var, x.detach(), None if var is None else var.detach(), key)


class _Tap(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, out_mean: Tensor, out_var: Tensor, x: Tensor, var: Tensor | None, key: int
    ) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(x, var, out_var)
        ctx.key = key
        return out_mean.clone(), out_var.clone()  # an input that is returned could not be changed in place

    @staticmethod
    def backward(ctx: Any, d_mean: Tensor, d_var: Tensor) -> tuple[Tensor | None, ...]:
        return *write(ctx.key, list(ctx.saved_tensors), [d_mean, d_var]), None, None, None
