"""Whole networks drawn from a posterior."""

from typing import Any

import torch
from torch import Tensor

from aebgpu.ops.categorical import class_log_probs
from aebgpu.ops.pbp import network
from aebgpu.ops.pbp.predict import predict_all
from aebgpu.pbp import arrays
from aebgpu.pbp.mixture import seeded_generator
from aebgpu.pbp.modes import ordinary_tensors
from aebgpu.pbp.posterior import Posterior
from aebgpu.pbp.settings import MAX_TOTAL_WEIGHTS, whole


class Functions:
    """Call it on rows to get (draws, rows, ...): noiseless targets, or class probabilities.

    A draw is the same function at every call, and differentiable in a tensor of rows.
    """

    def __init__(self, posterior: Posterior, count: int, random_state: Any, flat: bool, check: Any) -> None:
        count = whole("n_samples", count, MAX_TOTAL_WEIGHTS // posterior.shape.weights)
        generator, device = seeded_generator(random_state), posterior.mean.device
        member = torch.randint(len(posterior.mean), (count,), generator=generator).to(device)
        draws = torch.randn(count, posterior.shape.weights, generator=generator, dtype=torch.float32).to(device)
        layers = posterior.shape.layers(posterior.mean[member] + posterior.var[member].sqrt() * draws)
        self._layers = [layer * layer.shape[-1] ** -0.5 for layer in layers]
        self._posterior, self._flat, self._check = posterior, flat, check

    @ordinary_tensors()
    def __call__(self, X: Any) -> Any:
        x, posterior = self._check(X), self._posterior
        device, parts = posterior.mean.device, []
        for rows in arrays.blocks(len(x), max(x.shape[1], len(self._layers[0]) * posterior.shape.sizes[-1]), device):
            inputs = posterior.scaling.read_inputs(x, rows, device)
            if isinstance(x, Tensor) and x.requires_grad:
                inputs = posterior.scaling.inputs(x[rows].to(device)).float()
            parts.append(self._evaluate(inputs))
        values = torch.cat(parts, 1)
        return arrays.Kind.of(X, x).give(values.squeeze(-1) if self._flat else values)

    def _evaluate(self, x: Tensor) -> Tensor:
        posterior, width = self._posterior, max(self._posterior.shape.sizes[1:])
        columns = torch.nn.functional.pad(x, (0, 1), value=1).T
        groups = arrays.blocks(len(self._layers[0]), len(x) * width, x.device)
        values = torch.cat([self._outputs(draws, columns) for draws in groups]).mT
        targets, scaling = posterior.shape.noises, posterior.scaling
        if not targets:
            return class_log_probs(values.double(), None, posterior.spread).exp()
        if x.requires_grad:
            means = network.forward(posterior.shape, posterior.mean, posterior.var, x)[0]
        else:
            means = predict_all(posterior.stack, x)[0]
        centre = means[..., :targets].mean(0)
        return scaling.y_shift + scaling.y_scale * (centre + posterior.spread * (values[..., :targets] - centre))

    def _outputs(self, draws: slice, columns: Tensor) -> Tensor:
        """(draws, outputs, rows). With the rows last, the first layer of all the draws is one product."""
        first, *later = (layer[draws] for layer in self._layers)
        values = (first.flatten(0, 1) @ columns).unflatten(0, first.shape[:2])
        for layer in later:
            values = torch.baddbmm(layer[..., -1:], layer[..., :-1], values.relu_())
        return values
