"""Add a penalty to whatever an optimizer minimises, through its step hooks."""

import sys
import traceback
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

Penalty = Callable[[set[Tensor]], tuple[Tensor, list[Tensor]] | None]
"""From the tensors being trained to the penalty and those of them that it may depend on; None if there are none."""


class Attachment:
    """What `MatrixNormalPrior.attach` returns. `remove()` undoes it."""

    def __init__(self, optimizer: Optimizer, penalty: Penalty, after_step: Callable[[], None]) -> None:
        self.optimizer: Optimizer | None = optimizer
        self._penalty, self._stepped = penalty, after_step
        self._hooks = (
            optimizer.register_step_pre_hook(self._before_step),
            optimizer.register_step_post_hook(self._after_step),
        )

    def remove(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self.optimizer = None

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> Any:
        if _is_inner_step(optimizer):
            return None
        closure = args[1] if len(args) > 1 else kwargs.get("closure")  # args[0] is the optimizer
        if closure is None:
            self._add_gradient(optimizer)
            return None

        def closure_with_penalty() -> Any:
            """A closure clears the gradients, and a line search reads the loss that it returns."""
            loss = closure()
            penalty = self._add_gradient(optimizer)
            return loss if loss is None or penalty is None else loss + penalty

        if len(args) > 1:
            return (optimizer, closure_with_penalty, *args[2:]), kwargs
        return args, kwargs | {"closure": closure_with_penalty}

    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        if not _is_inner_step(optimizer):
            self._stepped()

    def _add_gradient(self, optimizer: Optimizer) -> Tensor | None:
        trained = {tensor for group in optimizer.param_groups for tensor in group["params"] if tensor.requires_grad}
        with torch.enable_grad():
            if (found := self._penalty(trained)) is None:
                return None
        penalty, tensors = found
        # GradScaler leaves it to a fused optimizer to divide the gradients by this.
        scale = getattr(optimizer, "grad_scale", None)
        seed = None if scale is None else scale.to(penalty).reshape(())
        # Not backward(): that would run DistributedDataParallel's hooks a second time.
        gradients = torch.autograd.grad(penalty, tensors, seed, allow_unused=True)
        totals, additions = [], []
        for tensor, gradient in zip(tensors, gradients, strict=True):
            if gradient is not None:
                if tensor.grad is None:
                    tensor.grad = torch.zeros_like(tensor)
                totals.append(tensor.grad)
                additions.append(gradient)
        with torch.no_grad():
            torch._foreach_add_(totals, additions)
        return penalty.detach()


@torch.compiler.disable
def _is_inner_step(optimizer: Optimizer) -> bool:
    """Torch runs the hooks again when a subclass calls `super().step()`. A flag would stay set if a step raised."""
    wrapper = type(optimizer).step.__code__
    frames = traceback.walk_stack(sys._getframe())
    return sum(frame.f_code is wrapper and frame.f_locals.get("self") is optimizer for frame, _ in frames) > 1
