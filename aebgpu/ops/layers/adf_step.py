"""One step of ADF on moment layers. Nothing in it waits for the device: a step that is refused is only counted.

With g = ∂log Z/∂m for one row and one weight, a step needs Σ g² over the rows, which autograd's sum does not hold, and
each row's g · step, which tells how far all the weights together may move. `ops/pbp/adf.py` has the formulas.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, distributed

from aebgpu.kernels.adf_step import AGREEMENT, COUNTERS, Noise, Posterior, Rows
from aebgpu.ops import backend, moments, trials
from aebgpu.ops.layers.layer_support import kernels
from aebgpu.ops.layers.products import kernel_products, torch_products
from aebgpu.ops.operation import Backend, Operation
from aebgpu.ops.pbp import adf


class Layer(NamedTuple):
    posteriors: list[Posterior]
    """The weight, and the bias if there is one."""
    rows: Rows | None
    """None if it ran only on other ranks."""
    transform: Callable[..., Tensor]
    """From an input, a weight and a bias to the ordinary layer's output."""
    squares: Callable[["Layer", Rows], list[Tensor]]
    """Σ g² for each of `posteriors`."""


class Batch(NamedTuple):
    layers: list[Layer]
    last: Rows
    """Of the layer nearest to the loss, whether or not it is trained."""
    d_log_z: Tensor | None
    """The loss's derivatives by a likelihood's log Z, which must all be −1."""
    noise: Noise | None
    residual: tuple[Tensor, Tensor] | None
    """The output's variance and its error, if the batch is one row and each noise saw one target."""
    group: "distributed.ProcessGroup | None"


def step(batch: Batch, tally: Tensor) -> None:
    """Absorb the batch, or change nothing and add one to the place in `tally` that says why."""
    chosen = "torch" if torch.compiler.is_compiling() else _backend_for(batch)
    if chosen == "torch":
        with torch_products(batch.last.d_mean, None):
            return definition(batch, tally)
    layers = [(layer.posteriors, layer.rows) for layer in batch.layers]
    options = [kernel_products(None)] if chosen == "triton" else []
    kernels(chosen, "adf_step").step(layers, batch.last, batch.d_log_z, batch.noise, tally, *options)
    written = [tensor for layer in batch.layers for posterior in layer.posteriors for tensor in posterior[:2]]
    return torch.autograd.graph.increment_version([*written, *(batch.noise[:2] if batch.noise else ())])


def _backend_for(batch: Batch) -> Backend:
    """The kernels serve several rows, in one process, of layers in which each row meets each weight once."""
    like = batch.last.d_mean
    if batch.group is not None or like.ndim != 2 or like.shape[0] < 2:
        return "torch"
    tensors = [*batch.last, batch.d_log_z, *(batch.noise[:3] if batch.noise else ())]
    for layer in batch.layers:
        if layer.rows is None or layer.squares is not expanded_squares or not layer.posteriors[0].mean.numel():
            return "torch"
        tensors += layer.rows
        for posterior in layer.posteriors:
            tensors += posterior
    dtype = like.dtype
    place = like.get_device()
    if all(t is None or (t.dtype is dtype and t.get_device() == place and t.is_contiguous()) for t in tensors):
        return backend.choose(OPERATION, like.device, dtype).backend
    return "torch"


def definition(batch: Batch, tally: Tensor) -> None:
    ranks = 1 if batch.group is None else distributed.get_world_size(batch.group)
    posteriors = [posterior for layer in batch.layers for posterior in layer.posteriors]
    mean, log_var, d_mean, d_log_var = (_flat(tensors) for tensors in zip(*posteriors, strict=True))
    [squares] = _total([_flat([square for layer in batch.layers for square in _squares(layer)])], batch.group)
    var = log_var.exp().clamp(min=torch.finfo(mean.dtype).tiny)
    slope = -ranks * d_mean  # DDP averages the gradients of minus log Z
    curvature = squares + 2 * ranks * d_log_var / var
    full_step = adf.batch_step(var, slope, curvature)

    along = _slopes_along(batch, _shaped_like(full_step, posteriors))
    last = batch.last
    stiffness = adf.stiffness(last.out_var.flatten(1), -last.d_mean.flatten(1), -last.d_var.flatten(1))
    unsummed = along.new_zeros(()) if batch.d_log_z is None else (batch.d_log_z.nan_to_num(-1, -1, -1) + 1).abs().sum()
    sums = [along.sum(), (stiffness * along.square()).sum(), along.abs().sum(), unsummed, torch.ones_like(along).sum()]
    rise, bend, scale, unsummed, rows = _total(sums, batch.group)

    if ranks == 1 and last.d_mean.shape[0] == 1:
        new_mean, new_var, is_skipped = adf.absorb_row(mean, var, slope, curvature)
        skipped = is_skipped.sum()
    else:
        new_mean, new_var = adf.absorb_batch(mean, var, slope, curvature, adf.damping(rise, bend))
        skipped = tally.new_zeros(())
    new_log_var = log_var + (new_var / var).log()
    new_noise = _new_noise(batch)

    is_summed = unsummed == 0
    is_finite = _flat([bend, slope, curvature, new_mean, new_log_var, *new_noise]).isfinite().all()
    agrees = ((slope * full_step).sum() - rise).abs() <= AGREEMENT * scale + 1e-9
    is_sound = is_summed & is_finite & agrees
    refusals = [~is_summed, is_summed & ~is_finite, is_summed & is_finite & ~agrees]
    tally += torch.stack([*refusals, is_sound * skipped, is_sound * rows.long()])

    means = _shaped_like(new_mean.where(is_sound, mean), posteriors)
    log_vars = _shaped_like(new_log_var.where(is_sound, log_var), posteriors)
    torch._foreach_copy_([each.mean for each in posteriors] + [each.log_var for each in posteriors], means + log_vars)
    for old, new in zip(batch.noise[:2] if batch.noise else (), new_noise, strict=True):
        old.copy_(new.where(is_sound, old))


def expanded_squares(layer: Layer, rows: Rows) -> list[Tensor]:
    """Where a row meets each weight once, g = δm m + 2 M δv v, and its square expands into three products."""
    weight = layer.posteriors[0].mean
    squared_deltas = rows.d_mean.square()
    total = squared_deltas.T @ rows.mean.square()
    if rows.var is not None:
        cross = (rows.d_mean * rows.d_var).T @ (rows.mean * rows.var)
        total = total + 4 * weight * (cross + weight * (rows.d_var.square().T @ rows.var.square()))
    return [total, squared_deltas.sum(0)][: len(layer.posteriors)]


def _squares(layer: Layer) -> list[Tensor]:
    if layer.rows is None:
        return [torch.zeros_like(posterior.mean) for posterior in layer.posteriors]
    return layer.squares(layer, layer.rows)


def _slopes_along(batch: Batch, steps: list[Tensor]) -> Tensor:
    """g · step for each row: in every layer, the deltas times the change of its output."""
    total = batch.last.d_mean.new_zeros(batch.last.d_mean.shape[0])
    for layer in batch.layers:
        own = steps[: len(layer.posteriors)]
        steps = steps[len(own) :]
        if (rows := layer.rows) is not None:
            change = rows.d_mean * layer.transform(rows.mean, *own)
            if rows.var is not None:
                change = change + rows.d_var * layer.transform(rows.var, 2 * layer.posteriors[0].mean * own[0])
            total = total - change.flatten(1).sum(1)
    return total


def _new_noise(batch: Batch) -> list[Tensor]:
    """The new `a` and `log_noise_var`, if there is a noise."""
    if (noise := batch.noise) is None:
        return []
    b = noise.log_noise_var.exp() * (noise.a - 1)
    if batch.residual is not None and batch.group is None:
        a, b = adf.absorb_precision(noise.a, b, *batch.residual)
    else:
        targets, d_log_noise = _total([torch.full_like(b, noise.targets), noise.d_log_noise], batch.group)
        a, b = adf.absorb_log_noise(noise.a, b, targets, -d_log_noise)
    return [a, (b / (a - 1)).log()]


def _flat(tensors: list[Tensor] | tuple[Tensor, ...]) -> Tensor:
    return torch.cat([tensor.reshape(-1) for tensor in tensors])


def _shaped_like(flat: Tensor, posteriors: list[Posterior]) -> list[Tensor]:
    parts = flat.split([posterior.mean.numel() for posterior in posteriors])
    return [part.view(posterior.mean.shape) for part, posterior in zip(parts, posteriors, strict=True)]


def _total(tensors: list[Tensor], group: "distributed.ProcessGroup | None") -> list[Tensor]:
    """The sums over all ranks of tensors of one shape, in one message."""
    if group is None:
        return tensors
    stacked = torch.stack(tensors)
    distributed.all_reduce(stacked, group=group)
    return list(stacked.unbind())


def _trial(device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    numbers = trials.Numbers(device, dtype)
    mean = numbers.normal(9, 20)
    var = numbers.positive(9, 20)
    weight, log_var = numbers.normal(2, 17, 20) / 8
    d_mean, d_var = numbers.normal(2, 9, 17) / 8
    by_mean, by_var = moments.linear_weight_backward(mean, var, weight, d_mean, d_var)
    posterior = Posterior(weight, log_var, by_mean, by_var * log_var.exp())
    rows = Rows(mean, var, numbers.positive(9, 17), d_mean, d_var)
    layer = Layer([posterior], rows, torch.nn.functional.linear, expanded_squares)
    noise = Noise(6 + numbers.positive(1), numbers.normal(1), numbers.positive(1), 9)
    batch = Batch([layer], rows, mean.new_full((9,), -1), noise, None, None)
    tally = mean.new_zeros(COUNTERS, dtype=torch.int64)
    return trials.changes((weight, log_var, *noise[:2]), lambda: step(batch, tally))


OPERATION = Operation("ADF step", {"triton": (torch.float32,), "numba": (torch.float32,)}, _trial)
