"""Probabilistic backpropagation's update, assumed density filtering, as a torch optimizer."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed

from aebgpu.nn import GaussianLikelihood, MomentLayer
from aebgpu.nn.rows import RowGradients
from aebgpu.nn.tape import Entry, Tape
from aebgpu.ops.layers.products import torch_products
from aebgpu.ops.pbp import adf

_AGREEMENT = 0.05  # how far the summed gradient may be from the rows' own; bfloat16 products are well within it


class _Sums(NamedTuple):
    """A weight or a bias, and its sums of g and of g² − 2h over the batch."""

    mean: Tensor
    var: Tensor
    slope: Tensor
    curvature: Tensor


class ADF(torch.optim.Optimizer):
    """Absorbs a batch into the moment layers of `net`, and into the noise of `likelihood` if there is one.

    The loss must be minus the sum of one log Z per row, with rows on dimension 0 of every layer's input. One row
    gets the published update. More get the minibatch update, damped so that it does not overshoot. There is no
    learning rate and no state. Under DistributedDataParallel the rows of all ranks form one batch.

    `skipped_steps` counts steps with non-finite gradients, and `skipped_weights` the times that the one-row update
    left a weight alone because its variance would not have stayed positive.
    """

    def __init__(self, net: torch.nn.Module, likelihood: GaussianLikelihood | None = None) -> None:
        if not isinstance(net, torch.nn.Module):
            raise TypeError(f"ADF takes the network itself, as in ADF(net), not a {type(net).__name__}")
        if not isinstance(likelihood, GaussianLikelihood | None):
            raise TypeError(f"likelihood must be an aebgpu.nn.GaussianLikelihood, not a {type(likelihood).__name__}")
        self._net, self._likelihood, self._tape = net, likelihood, Tape()
        self._names = {module: name for name, module in net.named_modules() if isinstance(module, MomentLayer)}
        noise = list(likelihood.parameters()) if likelihood else []
        super().__init__(_weights(net, list(self._names), noise) + noise, {})
        for module in [*self._names, *([likelihood] if likelihood else [])]:
            module.attach(self._tape)
        self.skipped_steps = self.skipped_weights = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._net, self._likelihood)

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._tape.clear()
        super().zero_grad(set_to_none)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None if closure is None else torch.enable_grad()(closure)()
        try:
            with torch.no_grad(), torch_products(self.param_groups[0]["params"][0], None):
                self._absorb()
        finally:
            self._tape.clear()
        return loss

    def _absorb(self) -> None:
        """Work out every new value, check them, and only then write any."""
        trained = [layer for layer in self._names if any(mean.grad is not None for mean, _ in layer.posteriors())]
        if not trained:
            return
        rows, noise_entry = self._read_tape()
        last = next(iter(rows.values()))
        one_row = len(last) == 1 and self._ranks == 1
        sums = self._sums(trained, rows)

        steps = {layer: [adf.batch_step(*part[1:]) for part in parts] for layer, parts in sums.items()}
        slopes = sum((rows[layer].slopes(steps[layer]) for layer in sums if layer in rows), last.mean.new_zeros(1))
        rise, bend, scale = self._total([slopes.sum(), (last.stiffness() * slopes.square()).sum(), slopes.abs().sum()])
        share, skipped, claimed_rise = adf.damping(rise, bend), torch.zeros_like(rise), torch.zeros_like(rise)

        updates, checked = self._noise_updates(noise_entry, one_row), [bend]
        for layer, parts in sums.items():
            for (mean, log_var), part, step in zip(layer.posteriors(), parts, steps[layer], strict=True):
                if one_row:
                    new_mean, new_var, invalid = adf.absorb_row(*part)
                    skipped = skipped + invalid.sum().float()
                else:
                    new_mean, new_var = adf.absorb_batch(*part, share)
                updates += [(mean, new_mean), (log_var, log_var + (new_var / part.var).log())]
                claimed_rise += (part.slope * step).sum()
                checked += [part.slope, part.curvature]

        finite = torch.stack([tensor.isfinite().all() for tensor in checked + [new for _, new in updates]]).all()
        agree = (claimed_rise - rise).abs() <= _AGREEMENT * scale + 1e-9
        is_finite, agrees, skipped_weights = torch.stack([finite, agree, skipped]).tolist()
        if not is_finite:
            self.skipped_steps += 1
            message = "ADF skipped a step whose gradients are not finite; the weights and the noise are unchanged"
            warnings.warn(message, RuntimeWarning, stacklevel=4)
            return
        if not agrees:
            raise RuntimeError(
                "the gradients are not the sum of the rows' own, so ADF changed nothing. Call zero_grad() before each "
                "backward(), do not clip or scale gradients, and use no weight outside its layer, as a KL term does."
            )
        self.skipped_weights += int(skipped_weights)
        for tensor, new in updates:
            tensor.copy_(new)

    def _read_tape(self) -> tuple[dict[MomentLayer, RowGradients], Entry | None]:
        """The layers' rows, last layer first, and the likelihood's entry."""
        entries = self._tape.entries
        if self._tape.repeated:
            names = sorted(self._names.get(module, "likelihood") for module in self._tape.repeated)  # type: ignore[call-overload]
            raise RuntimeError(
                f"ADF cannot tell the rows' gradients apart: {names} ran more than once since optimizer.zero_grad(). "
                "Use each layer once in a forward pass, and call backward() once for each step()."
            )
        rows = {layer: RowGradients(layer, entry) for layer, entry in entries.items() if isinstance(layer, MomentLayer)}
        if not rows:
            raise RuntimeError("ADF has seen no rows: run a forward and a backward pass before each step()")
        counts = {self._names[layer]: len(gradients) for layer, gradients in rows.items()}
        noise_entry = entries.get(self._likelihood) if self._likelihood else None
        if noise_entry:
            counts["likelihood"] = len(noise_entry.gradients[0])
            if (noise_entry.gradients[0].nan_to_num(-1, -1, -1) != -1).any():
                raise RuntimeError("ADF needs the loss -log_z.sum(), not a mean, a weighted sum or a scaled one")
        if len(set(counts.values())) > 1:
            raise RuntimeError(f"ADF needs the same rows on dimension 0 of every layer's input, but saw {counts}")
        return rows, noise_entry

    def _sums(self, layers: list[MomentLayer], rows: dict[MomentLayer, RowGradients]) -> dict[MomentLayer, list[_Sums]]:
        local = [
            square
            for layer in layers
            for square in (
                rows[layer].squares() if layer in rows else [torch.zeros_like(mean) for mean, _ in layer.posteriors()]
            )
        ]
        squares, scale = iter(self._total(local)), -self._ranks  # DDP averages the gradients of minus log Z

        def summed(mean: Tensor, log_var: Tensor) -> _Sums:
            var, square = log_var.exp().clamp(min=torch.finfo(mean.dtype).tiny), next(squares)
            if mean.grad is None and log_var.grad is None:
                return _Sums(mean, var, torch.zeros_like(mean), torch.zeros_like(mean))
            if mean.grad is None or log_var.grad is None:
                raise RuntimeError("ADF updates a mean and its variance together: freeze both or neither")
            return _Sums(mean, var, scale * mean.grad, square - 2 * scale * log_var.grad / var)

        return {layer: [summed(*posterior) for posterior in layer.posteriors()] for layer in layers}

    def _noise_updates(self, entry: Entry | None, one_row: bool) -> list[tuple[Tensor, Tensor]]:
        likelihood = self._likelihood
        if likelihood is None or entry is None or not likelihood.log_noise_var.requires_grad:
            return []
        error, var = (value.reshape(-1, len(likelihood.a)) for value in entry.values)
        if one_row and len(error) == 1:
            a, b = adf.absorb_precision(likelihood.a, likelihood.b, var[0], error[0])
        else:
            total_var = var + likelihood.noise_var
            d_log_noise = (likelihood.noise_var / total_var * (error.square() / total_var - 1)).sum(0) / 2
            count, d_log_noise = self._total([torch.full_like(d_log_noise, len(error)), d_log_noise])
            a, b = adf.absorb_log_noise(likelihood.a, likelihood.b, count, d_log_noise)
        return [(likelihood.a, a), (likelihood.log_noise_var, (b / (a - 1)).log())]

    @property
    def _ranks(self) -> int:
        return 1 if self._tape.process_group is None else distributed.get_world_size(self._tape.process_group)

    def _total(self, tensors: list[Tensor]) -> list[Tensor]:
        """The sums over all ranks, in one message."""
        if self._ranks == 1:
            return tensors
        flat = torch.cat([tensor.flatten() for tensor in tensors])
        distributed.all_reduce(flat, group=self._tape.process_group)
        parts = flat.split([tensor.numel() for tensor in tensors])
        return [part.view_as(tensor) for part, tensor in zip(parts, tensors, strict=True)]


def _weights(net: torch.nn.Module, layers: list[MomentLayer], noise: list[torch.nn.Parameter]) -> list[Tensor]:
    """The layers' parameters, once it is clear that ADF can train them and that nothing else waits to be trained."""
    if not layers:
        raise ValueError(f"{type(net).__name__} has no moment layers: build it from aebgpu.nn, or call nn.convert")
    weights: list[Tensor] = [parameter for layer in layers for parameter in layer.parameters()]
    if len(set(weights)) < len(weights):
        raise ValueError("ADF cannot train layers that share a weight")
    known = {*weights, *noise}
    if others := [name for name, value in net.named_parameters() if value.requires_grad and value not in known]:
        raise ValueError(f"ADF cannot train {others}: freeze them, or pass only the part made of moment layers")
    return weights
