"""Probabilistic backpropagation's update, assumed density filtering, as a torch optimizer."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from aebgpu.kernels.adf_step import NOT_FINITE, ROWS, SKIPPED_WEIGHTS, Noise
from aebgpu.nn import CategoricalLikelihood, GaussianLikelihood, MomentLayer
from aebgpu.nn.tape import Taped
from aebgpu.ops.layers import adf_step
from aebgpu.ops.layers.tape import Entry, Tape
from aebgpu.ops.pbp import adf
from aebgpu.optim.rows import rows_of, trained_part
from aebgpu.optim.tally import Tally

Likelihood = GaussianLikelihood | CategoricalLikelihood


class ADF(torch.optim.Optimizer):
    """Assumed density filtering: each step absorbs a batch into the weights' posterior. It has no learning rate.

    With g and h the derivatives of one row's log Z by a weight's mean m and variance v, a batch gives

        1/v ← 1/v + Σ (g² − 2h)        m ← m + v Σ g

    shortened until it does not overshoot. A batch of one row gets the published update. The loss must be minus the
    sum of one log Z per row, with rows on dimension 0 of every layer's input. Under DistributedDataParallel the rows
    of all ranks form one batch.

    Parameters
    ----------
    net : torch.nn.Module
        Its moment layers are trained. Any other parameters are left as they are, or to another optimizer.
        Layers that are fresh from `nn.convert` get their prior's variances now.
    likelihood : GaussianLikelihood or CategoricalLikelihood, optional
        The one that gives log Z. Leave it out if you write log Z yourself.

    Attributes
    ----------
    skipped_steps : int
        The steps that changed nothing because their gradients were not finite.
    skipped_weights : int
        The times that the one-row update left a weight alone because its variance would not have stayed positive.

    Notes
    -----
    A step that is not sound changes nothing, and then warns or raises. On a GPU, only the first step and every 100th
    wait for that news. A compiled step leaves it to the next `zero_grad()`, and the replay of a CUDA graph to the next
    `forget()` or reading of `skipped_steps`.

    Examples
    --------
    >>> import torch
    >>> from aebgpu import nn, optim
    >>> _ = torch.manual_seed(0)
    >>> x = torch.randn(256, 3)
    >>> y = x[:, 0] + 0.1 * torch.randn(256)
    >>> net = torch.nn.Sequential(nn.LinearReLU(3, 20), nn.Linear(20, 1))
    >>> likelihood = nn.GaussianLikelihood()
    >>> optimizer = optim.ADF(net, likelihood)
    >>> for epoch in range(20):
    ...     optimizer.forget()
    ...     for rows in torch.randperm(256).split(32):
    ...         optimizer.zero_grad()
    ...         (-likelihood(net(x[rows]), y[rows]).sum()).backward()
    ...         optimizer.step()
    >>> net(torch.tensor([1.0, 0.0, 0.0])).mean.round().item()
    1.0
    """

    def __init__(self, net: torch.nn.Module, likelihood: Likelihood | None = None) -> None:
        if not isinstance(net, torch.nn.Module):
            raise TypeError(f"ADF takes the network itself, as in ADF(net), not a {type(net).__name__}")
        if not isinstance(likelihood, Likelihood | None):
            raise TypeError(f"likelihood must be one of aebgpu.nn's, not a {type(likelihood).__name__}")
        layers = {name: module for name, module in net.named_modules() if isinstance(module, MomentLayer)}
        weights = _weights(net, list(layers.values()))
        super().__init__([*weights, *(likelihood.parameters() if likelihood else ())], {})
        for layer in layers.values():
            if layer.weight_log_var.requires_grad:
                layer.release_variances()
        self._net = net
        self._likelihood = likelihood
        self._tape = Tape()
        self._names: dict[int, str] = {}
        self._layers = {self._attach(layer, name): layer for name, layer in layers.items()}
        self._likelihood_key = self._attach(likelihood, "likelihood") if likelihood else 0
        self._tally = Tally(weights[0].device)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._net, self._likelihood)

    @property
    def skipped_steps(self) -> int:
        return self._tally.report()[NOT_FINITE]

    @property
    def skipped_weights(self) -> int:
        return self._tally.report()[SKIPPED_WEIGHTS]

    @torch.compiler.disable  # as torch's own is
    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear the gradients, and what the last backward pass noted of its rows."""
        self._tape.clear()
        self._tally.follow_up()
        if not set_to_none:
            return super().zero_grad(set_to_none)
        for parameter in self.param_groups[0]["params"]:  # torch's own takes as long as a small step's arithmetic
            parameter.grad = None
        return None

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Absorb the rows of the last backward pass, and return the closure's result if there is one."""
        loss = None if closure is None else torch.enable_grad()(closure)()
        try:
            with torch.no_grad():
                if batch := self._read_tape():
                    adf_step.step(batch, self._tally.for_step(batch.last.d_mean.device))
        finally:
            self._tape.clear()
        self._tally.follow_up()
        return loss

    @torch.no_grad()
    def forget(self, retention: float = 0.15) -> None:
        """Forget part of what was learnt, as the estimators do. Call it before each epoch.

        Without it every epoch counts the same rows again, and the variances collapse. The means stay, and each
        precision moves back towards the one that its layer started from, 1/v₀:

            1/v ← 1/v₀ + retention (1/v − 1/v₀)

        The noise forgets nothing. It would otherwise follow the errors on rows already fitted, which are too small.

        Parameters
        ----------
        retention : float, default 0.15
            The share that is kept. It is at least 400 / (400 + rows), for the rows absorbed since the last
            call, so that a small set settles. Before any rows, nothing is forgotten.
        """
        if not 0 < retention <= 1:
            raise ValueError(f"retention must be above 0 and at most 1, not {retention}")
        rows = self._tally.report()[ROWS]
        if not rows:
            return
        kept = adf.weight_retention(retention, rows)
        for layer in self._layers.values():
            for _, log_var in layer.posteriors():
                if log_var.requires_grad:
                    log_var.copy_(adf.forget(log_var.exp(), 1 / (layer.init_var or layer.prior_var), kept).log())
        self._tally.counts[ROWS] = 0

    def _attach(self, module: Taped, name: str) -> int:
        key = module.attach(self._tape)
        weakref.finalize(self, module.detach, key)
        self._names[key] = name
        return key

    def _read_tape(self) -> adf_step.Batch | None:
        """None if no layer has a gradient."""
        entries = self._tape.entries
        rows = {key: rows_of(self._layers[key], entry) for key, entry in entries.items() if key in self._layers}
        parts = [trained_part(layer, rows.get(key)) for key, layer in self._layers.items()]
        layers = [part for part in parts if part is not None]
        if not layers:
            return None
        if self._tape.repeated:
            raise RuntimeError(
                f"ADF cannot tell the rows' gradients apart: {sorted({self._names[k] for k in self._tape.repeated})} "
                "ran more than once since optimizer.zero_grad(). Use each layer once in a forward pass, and call "
                "backward() once for each step()."
            )
        if not rows:
            raise RuntimeError("ADF has seen no rows: run a forward and a backward pass before each step()")

        counts = {self._names[key]: seen.d_mean.shape[0] for key, seen in rows.items()}
        entry = entries.get(self._likelihood_key)
        d_log_z = None if entry is None else entry.gradients[0].contiguous()
        if d_log_z is not None:
            counts["likelihood"] = d_log_z.shape[0]
        last = next(iter(rows.values()))
        if any(count != last.d_mean.shape[0] for count in counts.values()):
            raise RuntimeError(f"ADF needs the same rows on dimension 0 of every layer's input, but saw {counts}")
        return adf_step.Batch(layers, last, d_log_z, *self._noise(entry), self._tape.process_group)

    def _noise(self, entry: Entry | None) -> tuple[Noise | None, tuple[Tensor, Tensor] | None]:
        likelihood = self._likelihood
        if entry is None or not isinstance(likelihood, GaussianLikelihood):
            return None, None
        if not (log_noise_var := likelihood.log_noise_var).requires_grad:
            return None, None
        slope, precision, var = entry.values
        targets = slope.numel() // log_noise_var.shape[0]
        residual = (var.flatten(), (slope / precision).flatten()) if targets == 1 else None
        return Noise(likelihood.a, log_noise_var, entry.gradients[3], targets), residual


def _weights(net: torch.nn.Module, layers: list[MomentLayer]) -> list[Tensor]:
    if not layers:
        raise ValueError(f"{type(net).__name__} has no moment layers: build it from aebgpu.nn, or call nn.convert")
    weights: list[Tensor] = [parameter for layer in layers for parameter in layer.parameters()]
    if len(set(weights)) < len(weights):
        raise ValueError("ADF cannot train layers that share a weight")
    return weights
