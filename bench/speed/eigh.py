"""The batched symmetric eigensolver against the libraries, in speed and in accuracy."""

from argparse import Namespace
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from aebgpu import linalg
from aebgpu.kernels.cuda import cusolver
from aebgpu.ops.linalg.eigh import OPERATION, uses_kernel
from bench.report import Cell, Table, Target, column
from bench.timing import seconds

SHAPES = ((1, 10), (1, 50), (1024, 16), (1024, 32), (256, 64), (64, 128), (32, 256), (16, 512), (8, 1024))
SPECTRA: dict[str, Callable[[Tensor], Tensor]] = {
    "indefinite": lambda i: (2.3 * i).sin(),
    "repeated": lambda i: i % 3 + 1,
    "clustered": lambda i: i % 2 + 1e-6 * i,
    "rank 1": lambda i: -(i == 0).double(),
    "zero": lambda i: 0 * i,
    "scale 1e-20": lambda i: 1e-20 * (2.3 * i).sin(),
    "scale 1e20": lambda i: 1e20 * (2.3 * i).sin(),
}


def with_spectrum(name: str, n: int) -> Tensor:
    """A symmetric float64 matrix with random eigenvectors."""
    vectors = torch.linalg.qr(torch.randn(n, n, dtype=torch.float64)).Q
    a = vectors * SPECTRA[name](torch.arange(n, dtype=torch.float64)) @ vectors.T
    return (a + a.T) / 2


def errors(a: Tensor, values: Tensor, vectors: Tensor) -> Tensor:
    """‖A Q − Q Λ‖ / ‖A‖ and ‖Qᵀ Q − I‖ / ‖I‖ by Frobenius, of one matrix."""
    a, values, vectors = a.double(), values.double(), vectors.double()
    identity = torch.eye(len(a), dtype=a.dtype, device=a.device)
    residual = (a @ vectors - vectors * values).norm() / a.norm().clamp(min=1e-300)
    return torch.stack([residual, (vectors.T @ vectors - identity).norm() / identity.norm()])


def run(options: Namespace) -> list[Table]:
    torch.manual_seed(0)
    shapes = [(batch, n) for batch, n in SHAPES if n <= 256 or not options.quick]
    dtypes = (torch.float32, torch.float64)
    speed = (
        "Wall time of a call from Python on random matrices, sorted and checked for errors; unchecked is "
        "`check_errors=False`. The kernel runs only on a GPU."
    )
    accuracy = (
        "The relative residual and the loss of orthogonality, by Frobenius, the worst of n = 10, 50 and 128; and the "
        "worst ratio of either to that of `torch.linalg.eigh` on this device, taken as at least one rounding error."
    )
    times = [_times(*shape, dtype, options.device) for dtype in dtypes for shape in shapes]
    accuracies = [_accuracy(name, dtype, options.device) for dtype in dtypes for name in SPECTRA]
    speed_targets = []
    if options.device.type == "cuda":
        for (name, gain), (_, n) in zip(column(times, "×").items(), shapes * len(dtypes), strict=True):
            least = 2 if n <= 64 else 1.5 if n == 128 else 0.9
            speed_targets.append(Target(f"{name}: speed over the best library's on an H100", gain, least))
    accuracy_target = Target("Error over torch's", column(accuracies, "Ratio"), most=10)
    return [
        Table("Eigendecomposition, ms", speed, times, targets=speed_targets),
        Table("Eigensolver accuracy", accuracy, accuracies, targets=[accuracy_target]),
    ]


def _times(batch: int, n: int, dtype: torch.dtype, device: torch.device) -> dict[str, Cell]:
    a = torch.randn(batch, n, n, dtype=dtype, device=device)
    a = a + a.mT
    values, vectors = linalg.eigh(a)
    if not errors(a[-1], values[-1], vectors[-1]).max() < 1_000 * torch.finfo(dtype).eps:
        raise RuntimeError(f"eigh is wrong on {batch} matrices of size {n} in {dtype}.")
    calls: dict[str, Callable[[], Any]] = {
        "aebgpu": partial(linalg.eigh, a),
        "unchecked": partial(linalg.eigh, a, check_errors=False),
        "torch": partial(torch.linalg.eigh, a),
    }
    if device.type == "cuda":
        import cupy

        calls["CuPy"] = partial(cupy.linalg.eigh, cupy.from_dlpack(a))
        if cusolver.available():
            calls["XsyevBatched"] = partial(cusolver.eigh, a)
    times = {name: 1e3 * seconds(call, device, budget=0.1) for name, call in calls.items()}
    best = min(list(times.values())[2:])
    runs_on = "kernel" if uses_kernel(OPERATION, a) else "library"
    return {
        "Batch × n": f"{batch:,} × {n:,}",
        "Type": _name(dtype),
        "Runs on": runs_on,
        **times,
        "×": best / times["aebgpu"],
    }


def _accuracy(spectrum: str, dtype: torch.dtype, device: torch.device) -> dict[str, Cell]:
    matrices = [with_spectrum(spectrum, n).to(device, dtype) for n in (10, 50, 128)]
    ours, theirs = (torch.stack([errors(a, *eigh(a)) for a in matrices]) for eigh in (linalg.eigh, torch.linalg.eigh))
    residual, orthogonality = ours.amax(0).tolist()
    ratio = float((ours / theirs.clamp(min=torch.finfo(dtype).eps)).max())
    return {
        "Spectrum": spectrum,
        "Type": _name(dtype),
        "Residual": residual,
        "Orthogonality": orthogonality,
        "Ratio": ratio,
    }


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
