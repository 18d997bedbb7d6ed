"""A Linear with its activation against the same moments in eager torch and under torch.compile."""

import argparse
import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from aebgpu import nn
from aebgpu.kernels.activation import Activation
from aebgpu.nn.activations import Activating
from aebgpu.ops.layers.activation import definition
from bench.report import Cell, Row, Table, Target, column
from bench.timing import graphed, seconds

Shape = tuple[int, int, int]
Call = Callable[[], Iterable[Tensor]]

TARGET_SHAPES = [(256, 91, 100), (65_536, 91, 100), (8_192, 1_024, 1_024)]
ODD_SHAPES = [(7, 13, 50), (1, 1_024, 1_024), (32, 2_048, 2_048), (16_384, 100, 1), (4_099, 517, 259)]
QUICK_SHAPES = [(256, 91, 100), (7, 13, 50), (32, 2_048, 2_048), (1_027, 517, 259)]
ACTIVATIONS = (nn.LeakyReLU(), nn.GELU(), nn.SiLU(), nn.Tanh(), nn.Sigmoid())
_BUDGET = 0.15  # seconds for one timing


def eager_layer(
    mean: Tensor, var: Tensor, weight: Tensor, bias: Tensor, log_var: Tensor, bias_log_var: Tensor
) -> tuple[Tensor, Tensor]:
    """The baseline: the textbook formulas as a user would write them, lighter than ours by every guard."""
    m, v = _affine(mean, var, weight, bias, log_var, bias_log_var)
    std = v.sqrt()
    alpha = m / std
    cdf, scaled_pdf = torch.special.ndtr(alpha), std * torch.exp(-0.5 * alpha * alpha) / math.sqrt(2 * math.pi)
    out_mean = m * cdf + scaled_pdf
    return out_mean, m * out_mean + v * cdf - out_mean * out_mean


def _affine(
    mean: Tensor, var: Tensor, weight: Tensor, bias: Tensor, log_var: Tensor, bias_log_var: Tensor
) -> tuple[Tensor, Tensor]:
    m = torch.addmm(bias, mean, weight.T)
    v = torch.addmm(bias_log_var.exp(), mean * mean + var, log_var.exp().T) + var @ (weight * weight).T
    return m, v


def _defined_layer(activation: Activation) -> Callable[..., tuple[Tensor, Tensor]]:
    """The baseline for the other activations: their definitions in plain torch, which a compiler can fuse."""

    class Defined(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, mean: Tensor, var: Tensor) -> tuple[Tensor, Tensor]:
            ctx.save_for_backward(mean, var)
            return definition([mean, var], [], activation)

        @staticmethod
        def backward(ctx: Any, d_mean: Tensor, d_var: Tensor) -> tuple[Tensor, Tensor]:
            return definition(list(ctx.saved_tensors), [d_mean, d_var], activation)

    return lambda *leaves: Defined.apply(*_affine(*leaves))


def kept_bytes(forward: Callable[[], object], parameters: Iterable[Tensor]) -> int:
    """What autograd saves for the backward pass, parameters aside."""
    saved: dict[int, Tensor] = {}

    def note(tensor: Tensor) -> None:
        saved[tensor.untyped_storage().data_ptr()] = tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda _: torch.empty(0)):
        forward()
    for parameter in parameters:
        saved.pop(parameter.untyped_storage().data_ptr(), None)
    sizes = [tensor.untyped_storage().nbytes() for tensor in saved.values()]
    saved.clear()  # the graph holds `note`, so these would otherwise never be freed
    return sum(sizes)


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--precision", choices=["high", "highest"], default="high", help="float32 matmul precision")


def run(options: argparse.Namespace) -> list[Table]:
    device = options.device
    before = torch.get_float32_matmul_precision()
    precision = options.precision if device.type == "cuda" else "highest"
    torch.set_float32_matmul_precision(precision)
    try:
        ceilings = _ceilings(device)
        cases = [_Case(shape, device) for shape in (QUICK_SHAPES if options.quick else TARGET_SHAPES + ODD_SHAPES)]
        both = []
        forward = []
        for case in cases:
            torch.compiler.reset()  # so that the limit on recompiling is never reached
            both += case.timings(backward=True)
            forward += case.timings(backward=False)
        memory = [case.memory() for case in cases]
        others = []
        for activation in ACTIVATIONS[1:2] if options.quick else ACTIVATIONS:
            for shape in TARGET_SHAPES if device.type == "cuda" else TARGET_SHAPES[:1]:
                torch.compiler.reset()
                timings = _Case(shape, device, activation).timings(backward=True)
                others += [{"Activation": type(activation).__name__, **row} for row in timings]
    finally:
        torch.set_float32_matmul_precision(before)

    setting = (
        f"`LinearReLU` on an uncertain input, float32 matmul precision `{precision}`, wall time with host overhead. "
        "Ratios above one are in our favour. TFLOP/s counts three matrix products forward and six backward, and GB/s "
        "each input, output and gradient once. Measured ceilings: {:.3g} TFLOP/s for a large matrix product and "
        "{:.0f} GB/s for a copy."
    ).format(*ceilings)
    return [
        Table("Moment layer, forward and backward", setting, both, targets=_targets(both, others, memory, device)),
        Table("Moment layer, forward", "The forward pass alone, keeping what a backward pass needs.", forward),
        Table(
            "Other activations, forward and backward",
            "The baselines run the same formulas from their plain-torch definitions.",
            others,
        ),
        Table("Memory kept for the backward pass", "Saved tensors, parameters aside.", memory),
    ]


def _targets(both: list[Row], others: list[Row], memory: list[Row], device: torch.device) -> list[Target]:
    def speed_ups(rows: list[Row], baseline: str) -> dict[str, float]:
        return column([row for row in rows if row.get("CUDA graph") != "yes"], f"× {baseline}")

    on_gpu = device.type == "cuda"
    names = [_name(shape) for shape in (TARGET_SHAPES if on_gpu else TARGET_SHAPES[:1])]
    main = [row for row in both if row["Rows × in × out"] in names]
    targets = [
        Target("Speed over torch.compile's, on the main shapes", speed_ups(main, "torch.compile"), least=2),
        Target("Speed over torch.compile's, on every shape", speed_ups(both, "torch.compile"), least=1),
        Target("Memory over eager's", column(memory, "Share"), most=0.5),
    ]
    if on_gpu:
        targets.append(Target("Speed over eager's on an H100, on the main shapes", speed_ups(main, "eager"), least=4))
        targets.append(Target("Other activations over torch.compile", speed_ups(others, "torch.compile"), least=2))
    return targets


def _name(shape: Shape) -> str:
    return " × ".join(f"{size:,}" for size in shape)


class _Case:
    def __init__(self, shape: Shape, device: torch.device, activation: Activating | None = None) -> None:
        rows, inputs, units = self.shape = shape
        torch.manual_seed(0)
        self.device = device
        self.layer = nn.Linear(inputs, units, device=device, activation=activation or nn.ReLU())
        self.baseline = _defined_layer(activation.activation) if activation else eager_layer
        self.x = nn.Gaussian(
            *(make(rows, inputs, device=device).requires_grad_() for make in (torch.randn, torch.rand))
        )
        self.leaves = [*self.x, *self.layer.parameters()]
        self.deltas = tuple(torch.randn(2, rows, units, device=device))
        self.name = _name(shape)

    def timings(self, backward: bool) -> list[dict[str, Cell]]:
        compiled = torch.compile(self.baseline, fullgraph=True, dynamic=False)
        forwards: dict[str, Call] = {
            "aebgpu": lambda: self.layer(self.x),
            "eager": lambda: self.baseline(*self.leaves),
            "torch.compile": lambda: compiled(*self.leaves),
        }
        calls = {name: functools.partial(self._passes, forward, backward) for name, forward in forwards.items()}
        for ours, theirs in zip(calls["aebgpu"](), calls["eager"](), strict=True):
            if not (ours - theirs).norm() <= 5e-3 * theirs.norm():
                raise RuntimeError(f"the layer and its baseline disagree at {self.name}")

        rows = [self._row({name: seconds(call, self.device, _BUDGET) for name, call in calls.items()}, backward)]
        if self.device.type == "cuda":
            times = {name: seconds(graphed(call), self.device, _BUDGET) for name, call in calls.items()}
            rows = [rows[0] | {"CUDA graph": "no"}, self._row(times, backward) | {"CUDA graph": "yes"}]
        return rows

    def memory(self) -> dict[str, Cell]:
        ours = kept_bytes(lambda: self.layer(self.x), self.layer.parameters())
        eager = kept_bytes(lambda: eager_layer(*self.leaves), self.layer.parameters())
        return {"Rows × in × out": self.name, "aebgpu, MB": ours / 1e6, "Eager, MB": eager / 1e6, "Share": ours / eager}

    def _passes(self, forward: Call, backward: bool) -> tuple[Tensor, ...]:
        out = tuple(forward())
        return torch.autograd.grad(out, self.leaves, self.deltas) if backward else tuple(t.detach() for t in out)

    def _row(self, times: dict[str, float], backward: bool) -> dict[str, Cell]:
        rows, inputs, units = self.shape
        ours, flops = times["aebgpu"], 2 * rows * inputs * units * (9 if backward else 3)
        moved = 4 * 2 * (rows * inputs + inputs * units + rows * units) * (2 if backward else 1)
        return {
            "Rows × in × out": self.name,
            **{f"{name}, ms": 1e3 * time for name, time in times.items()},
            "× eager": times["eager"] / ours,
            "× torch.compile": times["torch.compile"] / ours,
            "TFLOP/s": flops / ours / 1e12,
            "GB/s": moved / ours / 1e9,
        }


def _ceilings(device: torch.device) -> tuple[float, float]:
    """TFLOP/s of a large matrix product, and GB/s read and written by a copy larger than the caches."""
    size = 8192 if device.type == "cuda" else 1024
    matrix, source = torch.randn(size, size, device=device), torch.ones(2**26, device=device)
    target = torch.empty_like(source)
    return (
        2 * size**3 / seconds(lambda: matrix @ matrix.T, device, _BUDGET) / 1e12,
        2 * source.nbytes / seconds(lambda: target.copy_(source), device, _BUDGET) / 1e9,
    )
