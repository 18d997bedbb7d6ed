"""Fitting the head, on a sample of the rows."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from aebgpu.ops.precision import product
from aebgpu.pbp.model import Model
from aebgpu.pbp.networks import spectrum
from aebgpu.pbp.networks.head import Evidence, Features, Head, Posterior
from aebgpu.pbp.networks.sensitivity import random_inputs, sensitivity
from aebgpu.pbp.networks.spectrum import Spectrum
from aebgpu.pbp.records import map_tensors
from aebgpu.pbp.training.feed import Encoded

OTHER_ROWS = 4096
"""It learns from so many rows besides the folds."""
_MOST_INPUTS = 32
_FAMILIAR_SHARE = 0.85
_TUNING_ROUNDS = 3


class FittedHead(NamedTuple):
    head: Head
    left_out_mean: Tensor
    """(held-out rows, located): from a head that has not seen the row's fold."""
    left_out_var: Tensor


def fit_head(model: Model, sample: Encoded) -> FittedHead:
    random = np.random.default_rng(model.seed)
    inputs = sample.inputs[:, : model.scaling.encoding.plain].cpu()
    y = model.likelihood.as_outputs(sample.targets).cpu().double()
    weight = sample.weights.cpu().double()

    basis = _basis(model, sample.inputs)
    projected = product(inputs, basis)
    exact = _rows_for_exact_process(projected.numpy(), weight.numpy(), random)
    z = projected[exact].double().numpy()
    features, posterior = _start(basis, spectrum.fitted(z, y[exact].numpy(), weight[exact].numpy(), random), y.shape[1])

    phi = features(inputs).double()
    evidence = Evidence.of(phi, y, weight)
    posterior = posterior.tuned(evidence, _TUNING_ROUNDS)

    folds = sample.folds(len(sample.fold_sizes))
    means, variances = zip(
        *(posterior.left_out(evidence, phi[rows], y[rows], weight[rows]) for rows in folds), strict=True
    )
    var = torch.cat(variances)
    usual = var if len(var) else (phi[:1024] @ posterior.root).square().sum(1)
    head = Head.of(
        map_tensors(features, lambda each: each.to(model.device)), posterior, usual.quantile(_FAMILIAR_SHARE).item()
    )
    # The lengths and variances were fitted to these rows too, which flatters the errors as in Akaike's criterion.
    flattery = math.exp(min((basis.shape[1] + 3) / weight.sum().item(), 1))
    held_y = y[: len(var)]
    mean = held_y + flattery * (torch.cat(means) - held_y)
    return FittedHead(head, mean.float(), var.float()[:, None])


def blind_head(model: Model) -> Head:
    """One that has seen no row, for a stream."""
    basis = _basis(model, random_inputs(model.scaling.variance))
    features, posterior = _start(
        basis, spectrum.blind(basis.shape[1], np.random.default_rng(model.seed)), model.likelihood.located
    )
    return Head.of(
        map_tensors(features, lambda each: each.to(model.device)), posterior, familiar=posterior.prior.sum().item()
    )


def _start(basis: Tensor, chosen: Spectrum, outputs: int) -> tuple[Features, Posterior]:
    features = Features(basis, basis.new_zeros(basis.shape[1]), torch.from_numpy(chosen.frequencies).float())
    prior = torch.from_numpy(chosen.prior)
    mean = prior.new_zeros(len(prior), outputs)
    return features, Posterior(
        prior, torch.from_numpy(chosen.band), chosen.noise, mean, prior.sqrt().diag(), mean[0], 0.0
    )


def _basis(model: Model, inputs: Tensor) -> Tensor:
    """(plain inputs, chosen): it undoes the whitening, standardises, and picks those that matter most to the views."""
    scaling = model.scaling
    encoding = scaling.encoding
    variance = scaling.variance[: encoding.plain].cpu()
    is_candidate = (variance > 0) | (encoding.level.isnan().cpu() & (model.turns == 0))
    chosen = is_candidate.nonzero()[:, 0] if is_candidate.any() else torch.tensor([0])
    if len(chosen) > _MOST_INPUTS:
        by_plain = sensitivity(model.ensemble, inputs, scaling.plain_origin, model.likelihood.located)
        chosen = chosen[by_plain[chosen].argsort(descending=True, stable=True)[:_MOST_INPUTS]]

    basis = variance.new_zeros(encoding.plain, len(chosen))
    basis[chosen, torch.arange(len(chosen))] = 1 / scaling.scale
    if whitened := len(encoding.whitener):
        basis[:whitened] = torch.linalg.solve(encoding.whitener.cpu().double(), basis[:whitened].double()).float()
    return basis


def _rows_for_exact_process(z: np.ndarray, weight: np.ndarray, random: np.random.Generator) -> Tensor:
    """Drawn by weight. Rows with the same inputs count once, since copies would pass for a lack of noise."""
    order = np.argsort(random.exponential(size=len(z)) / weight)[: 4 * spectrum.EXACT_ROWS]
    _, firsts = np.unique(z[order], axis=0, return_index=True)
    return torch.from_numpy(order[np.sort(firsts)[: spectrum.EXACT_ROWS]])
