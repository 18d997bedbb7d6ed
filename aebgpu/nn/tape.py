"""What a backward pass leaves behind for `optim.ADF`, which needs each row's gradient and not only their sum."""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel


class Entry(NamedTuple):
    values: tuple[Any, ...]
    """What the module noted in the forward pass."""
    gradients: tuple[Tensor, ...]
    """The loss's derivatives by the module's outputs."""


class Tape:
    def __init__(self) -> None:
        self.entries: dict[torch.nn.Module, Entry] = {}
        """In the order of the backward pass."""
        self.repeated: set[torch.nn.Module] = set()
        self.process_group: torch.distributed.ProcessGroup | None = None

    def clear(self) -> None:
        self.entries, self.repeated = {}, set()

    def write(self, module: torch.nn.Module, entry: Entry) -> None:
        if module in self.entries:
            self.repeated.add(module)
        self.entries[module] = entry


class Taped(torch.nn.Module):
    """A module that writes to a tape for as long as the tape's owner lives. Its copies do not."""

    _tape: Callable[[], Tape | None] | None = None

    def attach(self, tape: Tape) -> None:
        self._tape = weakref.ref(tape)

    def is_taped(self) -> bool:
        return self._tape is not None and torch.is_grad_enabled() and self._tape() is not None

    @torch.compiler.disable
    def tap(self, outputs: tuple[Tensor, ...], values: tuple[Tensor | None, ...]) -> tuple[Tensor, ...]:
        """Return `outputs`, such that their gradients go on the tape along with `values`."""
        tape = self._tape() if self._tape else None
        if tape is None:
            return outputs
        if wrapper := DistributedDataParallel._get_active_ddp_module():
            tape.process_group = wrapper.process_group
        noted = tuple(None if value is None else value.detach() for value in values)
        return _Tap.apply(lambda gradients: tape.write(self, Entry(noted, gradients)), *outputs)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_tape"}


class _Tap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, write: Callable[[tuple[Tensor, ...]], None], *outputs: Tensor) -> tuple[Tensor, ...]:
        ctx.write = write
        return outputs

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        ctx.write(gradients)
        return None, *gradients
