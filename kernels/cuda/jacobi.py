"""Launch `jacobi.cu` on stacks of symmetric matrices: one launch, whatever their sizes."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from aebgpu.kernels.cuda import runtime

MAX_SWEEPS = 60  # about 10 are usual, and up to 30 on repeated eigenvalues in float64


class Layout(NamedTuple):
    """How a block holds matrices of up to `size` rows. It makes whole warps, and an even number of rows a lane."""

    size: int
    width: int
    lanes: int

    @property
    def threads(self) -> int:
        return self.size // (2 * self.width) * self.lanes

    def shared_bytes(self, dtype: torch.dtype) -> int:
        panel = self.width * (self.size // self.lanes + 1) * dtype.itemsize
        return 2 * self.threads * (-(-panel // 16) * 16)


# Beyond 128 rows, the columns outgrow a multiprocessor's registers.
LAYOUTS = (Layout(16, 1, 4), Layout(32, 2, 4), Layout(64, 2, 8), Layout(96, 2, 8), Layout(128, 2, 8))


def fits(n: int, dtype: torch.dtype, device: torch.device) -> bool:
    return n <= LAYOUTS[-1].size and _layout(n).shared_bytes(dtype) <= runtime.shared_memory_limit(device)


def eigh(stacks: Sequence[Tensor]) -> list[tuple[Tensor, Tensor]]:
    """Ascending eigenvalues, and eigenvectors in columns, of each (batch, n, n) stack."""
    if len(stacks) == 1:  # the same, without the views, which take the host longer than a small matrix takes the GPU
        stack = stacks[0].contiguous()
        values, vectors = stack.new_empty(stack.shape[:2]), torch.empty_like(stack)
        _launch("eigh", stacks, stack, values, vectors)
        return [(values, vectors.mT)]
    flat = _join(stacks)
    values, vectors = flat.new_empty(sum(stack.shape[:2].numel() for stack in stacks)), torch.empty_like(flat)
    _launch("eigh", stacks, flat, values, vectors)
    rows = _divide(vectors, [stack.shape for stack in stacks])
    return list(zip(_divide(values, [stack.shape[:2] for stack in stacks]), (row.mT for row in rows), strict=True))


def inv_threshold(stacks: Sequence[Tensor], scales: Sequence[float], bounds: tuple[float, float]) -> list[Tensor]:
    flat, shapes = _join(stacks), tuple(stack.shape for stack in stacks)
    each_scale = _scales(tuple(scales), shapes, flat.device) if len(set(scales)) > 1 else None
    out = torch.empty_like(flat)
    _launch("inv_threshold", stacks, flat, each_scale, float(scales[0]), *map(float, bounds), out)
    return _divide(out, shapes)


def invert(matrices: Tensor, bounds: tuple[float, float], out: Tensor) -> None:
    """`inv_threshold` at a scale of one, for contiguous (..., n, n). It allocates nothing, so a graph can hold it."""
    stack = matrices.flatten(0, -3)
    _launch("inv_threshold", [stack], stack, None, 1.0, *bounds, out)


@functools.cache
def kernel(name: str, layout: Layout, dtype: torch.dtype, max_sweeps: int) -> runtime.Kernel:
    definitions = (
        f"using real = {'float' if dtype == torch.float32 else 'double'};"
        f"constexpr real EPSILON = {torch.finfo(dtype).eps!r};"
        f"constexpr int SIZE = {layout.size}, WIDTH = {layout.width}, LANES = {layout.lanes};"
        f"constexpr int MAX_SWEEPS = {max_sweeps};"
    )
    return runtime.Kernel(name, ("jacobi.cu",), definitions)


@functools.cache
def _layout(n: int) -> Layout:
    return next(layout for layout in LAYOUTS if n <= layout.size)


def _launch(name: str, stacks: Sequence[Tensor], flat: Tensor, *arguments: runtime.Argument) -> None:
    shapes = tuple(stack.shape for stack in stacks)
    sizes = {shape[-1] for shape in shapes}
    problems = _problems(shapes, flat.device) if len(sizes) > 1 else None
    layout = _layout(max(sizes))
    runtime.launch(
        kernel(name, layout, flat.dtype, MAX_SWEEPS),
        sum(shape[0] for shape in shapes),
        layout.threads,
        *(flat, problems, max(sizes), *arguments),
        shared_bytes=layout.shared_bytes(flat.dtype),
    )


def _join(stacks: Sequence[Tensor]) -> Tensor:
    return stacks[0].contiguous().view(-1) if len(stacks) == 1 else torch.cat([stack.flatten() for stack in stacks])


def _divide(flat: Tensor, shapes: Sequence[torch.Size]) -> list[Tensor]:
    pieces = flat.split_with_sizes([shape.numel() for shape in shapes])
    return [piece.view(shape) for piece, shape in zip(pieces, shapes, strict=True)]


def _for_each_matrix(values: Tensor, shapes: Sequence[torch.Size]) -> Tensor:
    return values.repeat_interleave(torch.tensor([shape[0] for shape in shapes], device="cpu"))


@functools.lru_cache(maxsize=64)
def _problems(shapes: tuple[torch.Size, ...], device: torch.device) -> Tensor:
    n = _for_each_matrix(torch.tensor([shape[-1] for shape in shapes], device="cpu"), shapes)
    return torch.stack([n, (n * n).cumsum(0) - n * n, n.cumsum(0) - n], dim=1).to(device)


@functools.lru_cache(maxsize=64)
def _scales(scales: tuple[float, ...], shapes: tuple[torch.Size, ...], device: torch.device) -> Tensor:
    return _for_each_matrix(torch.tensor(scales, dtype=torch.float64, device="cpu"), shapes).to(device)
