"""Whole networks drawn from a posterior."""

from typing import Any

import torch
from torch import Tensor

from aebgpu.ops import network
from aebgpu.pbp import arrays
from aebgpu.pbp.categorical import class_log_probs
from aebgpu.pbp.mixture import seeded_generator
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
        self._layers = posterior.shape.layers(posterior.mean[member] + posterior.var[member].sqrt() * draws)
        self._posterior, self._flat, self._check = posterior, flat, check

    def __call__(self, X: Any) -> Any:
        x, posterior = self._check(X), self._posterior
        device, parts = posterior.mean.device, []
        for rows in arrays.blocks(len(x), len(self._layers[0]) * max(posterior.shape.sizes[1:]) // 4 + 1, device):
            raw = arrays.read(x, rows, device, "X")
            if isinstance(x, Tensor):
                raw = x[rows].to(raw)
            parts.append(self._evaluate(posterior.scaling.inputs(raw).float()))
        values = torch.cat(parts, 1)
        return arrays.Kind.of(X, x).give(values.squeeze(-1) if self._flat else values)

    def _evaluate(self, x: Tensor) -> Tensor:
        posterior, values = self._posterior, x
        for depth, layer in enumerate(self._layers):
            values = values.relu() if depth else values.expand(len(layer), -1, -1)
            scale = layer.shape[-1] ** -0.5
            values = torch.baddbmm(layer[:, None, :, -1], values, layer[..., :-1].mT, beta=scale, alpha=scale)
        targets, scaling = posterior.shape.noises, posterior.scaling
        if not targets:
            return class_log_probs(values.double(), None, posterior.spread).exp()
        centre = network.forward(posterior.shape, posterior.mean, posterior.var, x)[0][..., :targets].mean(0)
        return scaling.y_shift + scaling.y_scale * (centre + posterior.spread * (values[..., :targets] - centre))
