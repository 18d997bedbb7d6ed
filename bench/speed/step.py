"""One minibatch step against the same damped step in plain torch."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from aebgpu.kernels.constants import MOMENTUM
from aebgpu.kernels.stack import (
    GAUSSIAN,
    Batches,
    Rows,
    Shape,
    Stack,
    Visits,
)
from aebgpu.ops import moments
from aebgpu.ops.pbp import adf, kronecker, likelihoods, minibatch, network, schedule
from aebgpu.ops.pbp.order import row_order
from bench.report import Cell, Table, Target, column
from bench.timing import graphed, seconds

State = tuple[Tensor, Tensor, Tensor]
BATCH = 2048
_SIZES = (90, 100, 1), (90, 100, 100, 1)


def step_table(device: torch.device) -> Table:
    on_gpu = device.type == "cuda"
    steps = 128 if on_gpu else 16
    graphs = " Torch's steps run in one CUDA graph." if on_gpu else ""
    method = (
        f"One network on synthetic rows, float32 matmul precision `{torch.get_float32_matmul_precision()}`: the wall "
        f"time of {steps} steps over their number, once all three agree on the first. Torch is given the order of the "
        f"rows and the inverted factors, which aebgpu computes. Ratios above one are in our favour.{graphs}"
    )
    rows = [_compare(Shape(sizes, GAUSSIAN), steps, device) for sizes in _SIZES]
    targets = [Target("A step's speed over torch.compile's on an H100", column(rows, "Against torch.compile"), least=2)]
    return Table(f"One minibatch step of {BATCH:,} rows", method, rows, targets=targets * on_gpu)


def _compare(shape: Shape, steps: int, device: torch.device) -> dict[str, Cell]:
    name = "-".join(map(str, shape.sizes))
    start, visits = problem(shape, steps * BATCH, device)
    (rows,) = visits.rows
    batches = [batch.to(device, copy=True) for batch in row_order(rows, 0).split(BATCH)]
    probe = network.observe(start, 0, rows, batches[0][: schedule.PROBE_ROWS])
    inverses = minibatch.inverse_factors(probe, even_batches(1, BATCH).memory[0].to(device), lambda sums: sums)

    def ours(stack: Stack, count: int) -> State:
        minibatch.minibatch(stack, visits, 0, even_batches(count, BATCH))
        return stack[1:]

    def theirs(step: Callable[..., None], stack: Stack, count: int) -> State:
        velocity = torch.zeros_like(stack.mean[0])
        for batch in batches[:count]:
            step(stack, rows, batch, inverses, velocity)
        return stack[1:]

    methods: dict[str, Callable[[Stack, int], State]] = {
        "aebgpu": ours,
        "Eager": functools.partial(theirs, _torch_step),
        "torch.compile": functools.partial(theirs, torch.compile(_torch_step, fullgraph=True, dynamic=False)),
    }
    stacks = {method: Stack(shape, start.mean.clone(), start.var.clone(), start.noise.clone()) for method in methods}
    states = {method: run(stacks[method], 1) for method, run in methods.items()}
    for method, state in states.items():
        for before, after, expected in zip(start[1:], state, states["Eager"], strict=True):
            if not (after - expected).norm() <= 1e-2 * (expected - before).norm():
                raise RuntimeError(f"{method} and eager torch disagree at {name}")

    times = {}
    for method, run in methods.items():
        call = functools.partial(run, stacks[method], steps)
        graph = device.type == "cuda" and method != "aebgpu"
        times[method] = seconds(graphed(call) if graph else call, device) / steps
    ratios = {f"Against {method}": times[method] / times["aebgpu"] for method in ("Eager", "torch.compile")}
    return {"Shape": name, **{f"{method}, µs": time * 1e6 for method, time in times.items()}, **ratios}


def even_batches(steps: int, size: int) -> Batches:
    """For one network, as in the middle of a fit."""
    memory = torch.tensor([[100.0, 10.0]])
    return Batches(torch.arange(steps + 1)[None] * size, torch.tensor([schedule.PROBE_ROWS]), memory)


def problem(shape: Shape, count: int, device: torch.device) -> tuple[Stack, Visits]:
    """One untrained network, and rows with one target."""
    draw = functools.partial(torch.randn, generator=torch.Generator().manual_seed(0))
    x = draw(count, shape.sizes[0]).to(device)
    mean = draw(1, shape.weights).to(device)
    y = x[:, :1] * x[:, 1:2].tanh() + draw(count, 1).to(device)
    if not shape.noises:
        y = (y.abs() * shape.sizes[-1] / 3).floor() % shape.sizes[-1]
    noise = torch.full((1, shape.noises, 2), 6.0, dtype=torch.float64, device=device)
    return Stack(shape, mean, torch.full_like(mean, 0.5), noise), Visits([Rows(x, y, None, 0, count, 0)])


def _torch_step(stack: Stack, rows: Rows, batch: Tensor, inverses: list[kronecker.Inverses], velocity: Tensor) -> None:
    """`minibatch.definition` as one would write it for speed: no product with the inputs' variances, which are zero."""
    mean, var, (a, b), shape = stack.mean[0], stack.var[0], stack.noise[0].unbind(-1), stack.shape
    (first_mean, *means), (first_var, *variances) = shape.layers(mean), shape.layers(var)
    x = pad(rows.x[batch], (0, 1), value=1) * (shape.sizes[0] + 1) ** -0.5
    (out_mean, out_var), layers = moments.linear(x, None, first_mean, first_var), []
    for weights in zip(means, variances, strict=True):
        source, inputs = moments.rectify(out_mean, out_var), out_mean.shape[-1] + 1
        z, z_var = pad(source.mean, (0, 1), value=1) * inputs**-0.5, pad(source.var, (0, 1)) / inputs
        layers.append(network.Layer(*weights, z, z_var, source))
        out_mean, out_var = moments.linear(z, z_var, *weights)
    slope, curvature, d_noise = likelihoods.gaussian(rows.y[batch], out_mean, out_var, (b / (a - 1)).float())
    (d_mean, d_var), *deltas = network.backward(layers, slope, 0.5 * (slope.square() - curvature))

    first_sums = d_mean.T @ x, (d_mean.square() - 2 * d_var).T @ x.square()
    later_sums = [minibatch.batch_sums(*each, x.new_ones(())) for each in zip(layers, deltas, strict=True)]
    slopes, curvatures = zip(first_sums, *later_sums, strict=True)
    new_variances = list(map(adf.batch_var, shape.layers(var), curvatures))
    first_move, *moves = all_moves = list(map(kronecker.move, new_variances, slopes, inverses))
    change = (d_mean * (x @ first_move.T)).sum(-1)
    for layer, (d_mean, d_var), move in zip(layers, deltas, moves, strict=True):
        change += (d_mean * (layer.mean @ move.T) + 2 * d_var * (layer.var @ (layer.weight_mean * move).T)).sum(-1)
    share = adf.damping(change.sum(), (adf.stiffness(out_var, *deltas[-1]) * change.square()).sum())
    stack.noise[0] = torch.stack(adf.absorb_log_noise(a, b, a.new_full((), len(batch)), d_noise.sum(0)), -1)
    stack.mean[0] += velocity.mul_(MOMENTUM).add_(share * torch.cat([move.flatten() for move in all_moves]))
    stack.var[0] = torch.cat([each.flatten() for each in new_variances])
