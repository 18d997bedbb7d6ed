"""The processes that train one model together, each on its own rows. Usually there is only one."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed

from aebgpu.kernels.stack import Combine

T = TypeVar("T")


class Ranks:
    def __init__(self, distributed: bool) -> None:
        if distributed and not (torch.distributed.is_available() and torch.distributed.is_initialized()):
            raise RuntimeError(
                "distributed=True needs a process group. Start the program with torchrun, and call "
                "torch.distributed.init_process_group() before fit."
            )
        self.distributed = distributed
        self.is_first = not distributed or torch.distributed.get_rank() == 0
        self.count = torch.distributed.get_world_size() if distributed else 1

    @property
    def combine(self) -> Combine:
        return torch.distributed.all_reduce if self.distributed else None

    def gather(self, value: T) -> list[T]:
        if not self.distributed:
            return [value]
        values: list[Any] = [None] * self.count
        torch.distributed.all_gather_object(values, value)
        return values

    def attempt(self, action: Callable[[], T]) -> T:
        """The result of `action`. If it fails on any rank it fails on all, so that none waits for ever."""
        if not self.distributed:
            return action()
        failure = None
        try:
            result = action()
        except Exception as error:
            failure = error
        for rank, message in enumerate(self.gather(failure and f"{type(failure).__name__}: {failure}")):
            if message:
                raise ValueError(f"Rank {rank} failed with {message}") from failure
        return result

    def gather_from(self, action: Callable[[], T]) -> list[T]:
        return self.gather(self.attempt(action))

    def require_equal(self, facts: dict[str, Any]) -> None:
        first, *others = self.gather(facts)
        for rank, other in enumerate(others, 1):
            for name, value in first.items():
                if other.get(name) != value:
                    raise ValueError(
                        f"The ranks disagree on {name}: rank 0 has {value}, but rank {rank} has {other.get(name)}. "
                        "Give every rank the same estimator, columns and kind of device."
                    )
