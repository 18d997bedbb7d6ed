"""What the moment layers' operators share: registration with torch, the backend, and the limits of autograd."""

from collections.abc import Callable

import torch
from torch import Tensor

from aebgpu.ops import backend

KERNELS: backend.Kernels = {"triton": (torch.float32,)}


def register(name: str, run: Callable, shapes: Callable) -> Callable:
    """Make `run` an operator that `torch.compile` calls as it is. `shapes` returns empty outputs for it to trace."""
    torch.library.define(f"aebgpu::{name}", torch.library.infer_schema(run, mutates_args=()))
    torch.library.impl(f"aebgpu::{name}", "default", run)
    torch.library.register_fake(f"aebgpu::{name}", shapes)
    operator = getattr(torch.ops.aebgpu, name).default

    def call(first: Tensor, *rest: object) -> object:
        """Only a tracer needs the dispatcher, which would cost a small layer as much as its kernels."""
        traced = torch.compiler.is_compiling() or type(first) is not Tensor or torch._C._len_torch_dispatch_stack()
        return (operator if traced else run)(first, *rest)

    return call


def uses_triton(*operands: Tensor) -> bool:
    choice = backend.choose(KERNELS, operands[0].device, operands[0].dtype)
    return choice.backend == "triton" and all(operand.numel() for operand in operands)


def refuse_double_backward() -> None:
    """`once_differentiable` would let a gradient penalty through as a constant."""
    if torch.is_grad_enabled():
        raise RuntimeError("moment layers have no second derivative: differentiate them without create_graph=True")
