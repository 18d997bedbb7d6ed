"""Eigendecompositions of stacks of symmetric matrices, read from their lower triangles.

Nothing here raises or waits for the device on account of one matrix. One that is not finite, or on which the solver
does not converge, gets NaN eigenvalues, so that the caller can say which it was.
"""

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from aebgpu.kernels.cuda import cusolver, jacobi
from aebgpu.ops import backend, cost, trials
from aebgpu.ops.operation import Operation

_TORCH_BATCHES = torch.__version__ >= "2.12"  # compared as versions; older ones loop over the matrices
_LIBRARY_BATCH = 16_384  # cuSOLVER refuses batches of about twice this

Result = TypeVar("Result")


def eigh(stacks: Sequence[Tensor]) -> list[tuple[Tensor, Tensor]]:
    """For each (batch, n, n) stack, ascending eigenvalues and eigenvectors in columns. One device and one dtype."""
    return route(
        OPERATION,
        stacks,
        kernel=lambda small: jacobi.eigh([stacks[index] for index in small]),
        library=lambda same_size: library_eigh([stacks[index] for index in same_size]),
    )


def route(
    operation: Operation,
    stacks: Sequence[Tensor],
    kernel: Callable[[list[int]], list[Result]],
    library: Callable[[list[int]], list[Result]],
) -> list[Result]:
    """One result a stack. The indices of all that the kernel serves go to it at once, and the rest size by size."""
    groups: dict[int | None, list[int]] = {}
    for index, stack in enumerate(stacks):
        groups.setdefault(None if uses_kernel(operation, stack) else stack.shape[-1], []).append(index)
    results: dict[int, Result] = {}
    for size, indices in groups.items():
        results.update(zip(indices, (kernel if size is None else library)(indices), strict=True))
    return [results[index] for index in range(len(stacks))]


def uses_kernel(operation: Operation, stack: Tensor) -> bool:
    chosen = backend.choose(operation, stack.device, stack.dtype).backend == "cuda"
    fits = chosen and stack.numel() > 0 and jacobi.fits(stack.shape[-1], stack.dtype, stack.device)
    return fits and not _is_quicker_on_host(stack)


def library_eigh(stacks: Sequence[Tensor]) -> list[tuple[Tensor, Tensor]]:
    """`eigh` for stacks of one size, by LAPACK or cuSOLVER."""
    lower = torch.cat(list(stacks)).tril_()
    if lower.numel() == 0:
        return [(stack.new_empty(stack.shape[:2]), torch.empty_like(stack)) for stack in stacks]
    # The libraries see only finite matrices of unit scale: they promise nothing for NaN, and may square the entries.
    scale = lower.abs().amax((1, 2), keepdim=True)
    solved = [_solve(chunk) for chunk in lower.div_(scale).nan_to_num_(nan=0.0).split(_LIBRARY_BATCH)]
    values, vectors = solved[0] if len(solved) == 1 else map(torch.cat, zip(*solved, strict=True))
    counts = [len(stack) for stack in stacks]
    values = values * scale[:, 0].nan_to_num(nan=torch.nan, posinf=torch.nan)
    return list(zip(values.split(counts), vectors.split(counts), strict=True))


def _is_quicker_on_host(stack: Tensor) -> bool:
    """Most cards for sale have hardly any float64 units. A CUDA graph cannot leave the card, though."""
    batch, n, _ = stack.shape
    if not stack.is_cuda or stack.dtype != torch.float64 or n > jacobi.LAYOUTS[-1].size:
        return False
    return cost.lapack_is_quicker(batch, n, stack.device) and not torch.cuda.is_current_stream_capturing()


def _solve(stack: Tensor) -> tuple[Tensor, Tensor]:
    if _is_quicker_on_host(stack):
        on_host = _solve(stack.cpu())
        return on_host[0].to(stack.device), on_host[1].to(stack.device)
    if stack.is_cuda and not _TORCH_BATCHES and len(stack) > 1 and cusolver.available():
        return cusolver.eigh(stack)
    try:
        return torch.linalg.eigh(stack)
    except torch.linalg.LinAlgError:
        if len(stack) == 1:
            return torch.full_like(stack[:, 0], torch.nan), torch.full_like(stack, torch.nan)
        values, vectors = zip(*map(_solve, stack.chunk(2)), strict=True)  # find those that failed
        return torch.cat(values), torch.cat(vectors)


def _trial(device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    [(values, vectors)] = eigh([trials.Numbers(device, dtype).symmetric(2, 7)])
    return [values, vectors.abs()]  # an eigenvector's sign is arbitrary


OPERATION = Operation("eigh", {"cuda": (torch.float32, torch.float64)}, _trial)
