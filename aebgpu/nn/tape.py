"""The base of the modules whose rows `optim.ADF` needs to see."""

from typing import Any

import torch

from aebgpu.ops.layers import tape


class Taped(torch.nn.Module):
    """A module that writes to a tape between `attach` and `detach`. Its copies do not."""

    _tape_key = 0

    def attach(self, to: tape.Tape) -> int:
        self._tape_key = tape.open_key(to)
        return self._tape_key

    def detach(self, key: int) -> None:
        tape.close_key(key)
        if self._tape_key == key:  # or else a later optimizer has taken the module over
            self._tape_key = 0

    def tape_key(self) -> int:
        """Where this forward pass will have its gradients written, or zero."""
        return self._tape_key if torch.is_grad_enabled() else 0

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_tape_key"}
