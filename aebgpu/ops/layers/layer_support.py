"""What the moment layers' operators share: registration with torch, the backend, and the limits of autograd."""

import functools
import importlib
from collections.abc import Callable
from types import ModuleType

import torch
from torch import Tensor

from aebgpu.ops import backend
from aebgpu.ops.operation import Backend, Operation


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


def chosen_backend(operation: Operation, first: Tensor, second: Tensor) -> Backend:
    """The kernels take no empty operand."""
    return backend.choose(operation, first.device, first.dtype).backend if first.numel() and second.numel() else "torch"


@functools.cache
def kernels(chosen: Backend, name: str) -> ModuleType:
    """A module of the chosen backend's folder. Importing it, with Numba or Triton, waits until it is needed."""
    return importlib.import_module(f"aebgpu.kernels.{'cpu' if chosen == 'numba' else chosen}.{name}")


def is_exporting() -> bool:
    """Whether the graph being recorded must run without this package, and so of torch's own operators."""
    return torch.compiler.is_exporting() or torch.jit.is_tracing()


def refuse_double_backward() -> None:
    """`once_differentiable` would let a gradient penalty through as a constant."""
    if torch.is_grad_enabled():
        raise RuntimeError("moment layers have no second derivative: differentiate them without create_graph=True")


def can_wait(tensor: Tensor) -> bool:
    """Whether the host may read `tensor` now, which it may not while a graph is being compiled or captured."""
    return not (torch.compiler.is_compiling() or (tensor.is_cuda and torch.cuda.is_current_stream_capturing()))
