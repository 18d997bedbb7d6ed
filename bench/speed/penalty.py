"""What the matrix-normal prior costs: its penalty, its update, a very long weight, and a ResNet-18 step."""

import copy
import multiprocessing
import re
from argparse import Namespace
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from torch import Tensor, nn

from aebgpu import MatrixNormalPrior
from aebgpu.kernels.cuda import cusolver
from aebgpu.ops.linalg.kron_penalty import definition
from bench.accuracy import mnist, sarcos
from bench.report import Row, Table, Target, column
from bench.speed.resnet import resnet18
from bench.timing import seconds, seconds_once

Eigensolver = Callable[[Tensor], tuple[Tensor, Tensor]]
UPDATE_EVERY = 100
_QUICK_SIDE = 1_000  # a quick run leaves out the dense baselines of longer weights, which take a CPU minutes


def run(options: Namespace) -> list[Table]:
    torch.manual_seed(0)
    networks = {
        "10 × 50": nn.Linear(50, 10),
        "The paper's CNN, 4 layers": mnist.network(),
        "The SARCOS network, 3 layers": sarcos.network(),
        "24 layers of 256 × 256": nn.Sequential(*(nn.Linear(256, 256) for _ in range(24))),
        "ResNet-18's 18 main weights": resnet18(),
    }
    penalties, updates = [], []
    for name, network in networks.items():
        matrices = [tensor for tensor in network.parameters() if tensor.ndim > 1 and tensor.shape[2:] != (1, 1)]
        weights = [matrix.detach().flatten(1).to(options.device).requires_grad_() for matrix in matrices]
        penalty, update = _compare(weights, options.quick)
        penalties.append({"Weights": name} | penalty)
        updates.append({"Weights": name} | update)
    return [
        Table(
            "Penalty and gradient, ms",
            "Wall time of `penalty().backward()` on float32 weights, checked against the definition first. The "
            "baselines use dense float32 precisions, whereas aebgpu computes in float64.",
            penalties,
            targets=_targets(penalties, updates, options.device),
        ),
        Table(
            "Precision update, ms",
            "Wall time of `update()`, in float64, against Algorithm 1 in float32 on dense matrices: layer by layer "
            "with `torch.linalg.eigh`, and on a GPU batched by shape with `XsyevBatched`.",
            updates,
        ),
        _long_weight(),
        _training_step(options.device, options.quick),
    ]


def _targets(penalties: list[Row], updates: list[Row], device: torch.device) -> list[Target]:
    if device.type == "cpu":
        return [
            Target("The penalty's speed over eager's", column(penalties, "× eager"), least=1),
            Target("The update's speed over eager's", column(updates, "× eager"), least=1),
        ]
    over_eager = column(penalties, "× eager")
    return [
        Target("The penalty's speed over eager's on an H100", over_eager, least=2),
        Target("The same on 24 layers", over_eager["24 layers of 256 × 256"], least=10),
        Target("The penalty's speed over torch.compile's", column(penalties, "× torch.compile"), least=2),
        Target("The update's speed over eager's", column(updates, "× eager"), least=5),
        Target("The update's speed over XsyevBatched's", column(updates, "× XsyevBatched"), least=2),
    ]


def _compare(weights: list[Tensor], quick: bool) -> tuple[Row, Row]:
    device, prior = weights[0].device, MatrixNormalPrior(weights)
    prior.update()
    _check(prior, weights)

    def with_gradient(penalty: Callable[[], Tensor]) -> float:
        def call() -> None:
            for weight in weights:
                weight.grad = None
            penalty().backward()

        return _milliseconds(call, device)

    penalties, updates = {"aebgpu": with_gradient(prior.penalty)}, {"aebgpu": _milliseconds(prior.update, device)}
    if quick and max(max(weight.shape) for weight in weights) > _QUICK_SIDE:
        return {**penalties}, {**updates}
    rows, columns = ([torch.eye(weight.shape[side], device=device) for weight in weights] for side in (0, 1))

    def dense_penalty() -> Tensor:
        traces = [(row @ w @ column * w).sum() for row, w, column in zip(rows, weights, columns, strict=True)]
        return prior.strength * torch.stack(traces).sum()

    penalties["eager"] = with_gradient(dense_penalty)
    if not quick:
        penalties["torch.compile"] = with_gradient(torch.compile(dense_penalty, dynamic=False))
    updates["eager"] = _dense_update([[weight] for weight in weights], torch.linalg.eigh, prior.bounds)
    if device.type == "cuda" and cusolver.available():
        by_shape = [[w for w in weights if w.shape == shape] for shape in {weight.shape for weight in weights}]
        updates["XsyevBatched"] = _dense_update(by_shape, cusolver.eigh, prior.bounds)
    return _with_speed_ups(penalties), _with_speed_ups(updates)


def _check(prior: MatrixNormalPrior, weights: list[Tensor]) -> None:
    rows, columns = zip(*map(prior.precisions, weights), strict=True)
    gradient = torch.cat([piece.flatten() for piece in torch.autograd.grad(prior.penalty(), weights)])
    with torch.no_grad():
        expected = prior.strength * definition(weights, rows, columns)[1]
    if not (gradient - expected).norm() <= 1e-6 * expected.norm():
        raise RuntimeError("The penalty's gradient differs from its definition.")


@torch.no_grad()
def _dense_update(groups: list[list[Tensor]], eigh: Eigensolver, bounds: tuple[float, float]) -> float:
    def inv_threshold(scatter: Tensor, scale: int) -> Tensor:
        values, vectors = eigh(scatter)
        return vectors * (scale / values.clamp(min=1e-30)).clamp(*bounds)[:, None] @ vectors.mT

    stacks = [torch.stack(group) for group in groups]
    identities = [torch.eye(stack.shape[2], device=stack.device) for stack in stacks]

    def update() -> None:
        for w, columns in zip(stacks, identities, strict=True):
            inv_threshold(w.mT @ inv_threshold(w @ columns @ w.mT, w.shape[2]) @ w, w.shape[1])

    return _milliseconds(update, stacks[0].device)


def _with_speed_ups(times: dict[str, float]) -> Row:
    return {**times, **{f"× {name}": time / times["aebgpu"] for name, time in times.items() if name != "aebgpu"}}


def _milliseconds(call: Callable[[], object], device: torch.device) -> float:
    """A call that is slow even when warm is timed only once."""
    call()
    once = seconds_once(call, device)
    return 1e3 * (once if once > 0.25 else seconds(call, device, budget=0.2))


def _long_weight() -> Table:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh_process:
        cost = fresh_process.submit(_measure_long_weight).result()
    method = (
        "Making the prior, one update, and the penalty with its gradient, on the CPU in a fresh process. Memory is the "
        "rise in peak resident size."
    )
    targets = [Target("A long weight, s", cost["Seconds"], most=1), Target("A long weight, MB", cost["MB"], most=200)]
    return Table("A 10 × 100,000 weight", method, [{**cost}], targets=targets)


def _measure_long_weight() -> dict[str, float]:
    weight = torch.randn(10, 100_000, requires_grad=True)

    def once() -> None:
        prior = MatrixNormalPrior(weight)
        prior.update()
        prior.penalty().backward()

    before = _resident_megabytes("VmRSS")
    elapsed = seconds_once(once, weight.device)
    return {"Seconds": elapsed, "MB": _resident_megabytes("VmHWM") - before}


def _resident_megabytes(field: str) -> float:
    status = Path("/proc/self/status")
    found = re.search(rf"{field}:\s*(\d+) kB", status.read_text()) if status.exists() else None
    return int(found[1]) * 1024 / 1e6 if found else float("nan")


def _training_step(device: torch.device, quick: bool) -> Table:
    batch, side = (16, 64) if quick else (128, 224)
    x, y = torch.randn(batch, 3, side, side, device=device), torch.randint(1000, (batch,), device=device)
    network = resnet18().to(device)

    def step_time(with_prior: bool) -> float:
        model = copy.deepcopy(network)
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)

        def step() -> None:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()

        if not with_prior:
            return _milliseconds(step, device)
        prior = MatrixNormalPrior(model, strength=1e-7)
        prior.attach(optimizer, update_every=10**9)
        return _milliseconds(step, device) + _milliseconds(prior.update, device) / UPDATE_EVERY

    without, with_prior = step_time(False), step_time(True)
    method = (
        f"SGD on ResNet-18 in float32 with torch's default settings, on {batch} random images of {side} × {side}. The "
        f"prior is attached to all 21 weights, and its time includes 1/{UPDATE_EVERY} of an update. Its cost does not "
        "depend on the batch."
    )
    slower = 100 * (with_prior / without - 1)
    row: Row = {"Without, ms": without, "With, ms": with_prior, "Slower, %": slower}
    targets = [Target("A step with the prior on an H100, % slower", slower, most=5)]
    return Table("A training step", method, [row], targets=targets if device.type == "cuda" and not quick else [])
