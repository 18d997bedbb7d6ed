"""Functions drawn from the posterior, as deviations from the predicted mean that are joint across rows."""

from typing import NamedTuple

import torch
from torch import Tensor

from aebgpu.ops.precision import unrounded
from aebgpu.pbp.networks.ensemble import Ensemble, Outputs, Parts
from aebgpu.pbp.networks.view import View

_WEIGHT_DRAWS = 16


class Factors(NamedTuple):
    """Two matrices (outputs, rows, terms). Times a standard normal vector, each gives a draw's deviations."""

    own: Tensor
    """For the members' scatter and variances."""
    doubt: Tensor


class Sampler:
    """A Gaussian process with the ensemble's variances, and with the correlations of its members, of a few draws of
    their weights, and of the head.
    """

    def __init__(self, ensemble: Ensemble, generator: torch.Generator) -> None:
        self._ensemble = ensemble
        self._layers = [_drawn_layers(view, generator) for view, _ in ensemble.voting]
        head_terms = 0 if ensemble.head is None else 2 * len(ensemble.head.matrix) + 1
        self.terms = ensemble.members + _WEIGHT_DRAWS + head_terms + 1
        """Of both factors."""
        widest = max(max(view.shape.sizes) for view, _ in ensemble.voting)
        self.numbers_a_row = 6 * _WEIGHT_DRAWS * widest
        """That the drawn networks hold at once: a layer's inputs, their ReLU and its outputs, for both signs."""

    def normals(self, outputs: int, count: int, generator: torch.Generator) -> Tensor:
        """(outputs, terms, count). Given the member, the outputs are independent, as in the predictions."""
        normals = torch.randn(outputs, self.terms, count, generator=generator, dtype=torch.float32)
        shared = self._ensemble.members
        normals[1:, :shared] = normals[0, :shared]
        return normals

    def factors(self, inputs: Tensor, parts: Parts, outputs: Outputs, ignorance: Tensor, located: int) -> Factors:
        """For the first `located` outputs, at rows with these `inputs`, `parts`, `outputs` and `ignorance`."""
        unknown = (ignorance + 1e-30).sqrt().to(inputs.dtype).expand(located, -1, -1)
        ensemble = self._ensemble
        mean = outputs.mean[..., :located]
        scatter = (mean - mean.mean(0)).permute(2, 1, 0) / len(mean) ** 0.5
        wobble = _with_variance(self._wobble(inputs)[:located], parts.var[..., :located].mean(0).T[..., None])
        if ensemble.head is None or parts.head_mean is None:
            return Factors(torch.cat([scatter, wobble], -1), unknown)

        head = parts.head_factor.expand(located, -1, -1)
        head_var = parts.head_factor.square().sum(1, keepdim=True)
        familiar = _with_variance(head, head_var.clamp(max=ensemble.head.familiar))
        own_doubt, dispute = ensemble.head.doubts(head_var, ensemble.difference(parts.head_mean, parts.mean))
        share = ensemble.head_share
        own = [scatter, (1 - share) * wobble, share * familiar]
        doubt = [_with_variance(head, own_doubt), dispute.T[..., None], unknown]
        return Factors(torch.cat(own, -1), torch.cat(doubt, -1))

    def _wobble(self, inputs: Tensor) -> Tensor:
        """(outputs, rows, draws): half of the difference between networks with opposite draws of the weights."""
        total = inputs.new_zeros(())
        for (view, share), layers in zip(self._ensemble.voting, self._layers, strict=True):
            values = unrounded(inputs[:, : view.inputs]).T.expand(2 * _WEIGHT_DRAWS, -1, -1)
            for index, layer in enumerate(map(unrounded, layers)):
                values = torch.baddbmm(layer[..., -1:], layer[..., :-1], values.relu() if index else values)
            total = total + share * (values[:_WEIGHT_DRAWS] - values[_WEIGHT_DRAWS:])
        return total.permute(1, 2, 0).to(inputs.dtype)


def _drawn_layers(view: View, generator: torch.Generator) -> list[Tensor]:
    device = view.mean.device
    member = torch.arange(_WEIGHT_DRAWS, device=device) % len(view.mean)
    draws = torch.randn(_WEIGHT_DRAWS, view.shape.weights, generator=generator, dtype=torch.float32).to(device)
    step = view.var[member].sqrt() * draws
    weights = torch.cat([view.mean[member] + step, view.mean[member] - step])
    return [layer * layer.shape[-1] ** -0.5 for layer in view.shape.layers(weights)]


def _with_variance(factor: Tensor, var: Tensor) -> Tensor:
    return factor * ((var + 1e-30) / (factor.square().sum(-1, keepdim=True) + 1e-30)).sqrt()
