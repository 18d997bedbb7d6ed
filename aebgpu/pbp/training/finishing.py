"""After the epochs: fit the head, weigh it and the views by their held-out loss, and calibrate their average."""

import dataclasses
import functools
import math
from collections.abc import Callable

import numpy as np
import torch
from scipy import optimize
from torch import Tensor

from aebgpu.kernels.cpu.blas import serial_blas
from aebgpu.kernels.stack import Visits
from aebgpu.ops.pbp.predict import predict, predict_all
from aebgpu.pbp.inputs import arrays
from aebgpu.pbp.likelihoods.base import HeldOut, Likelihood, pooled
from aebgpu.pbp.model import Model, Watch
from aebgpu.pbp.networks.ensemble import Ensemble, Outputs
from aebgpu.pbp.networks.view import View, base_noise
from aebgpu.pbp.threads import on_all_cores, serial_torch
from aebgpu.pbp.training.feed import Encoded, Feed
from aebgpu.pbp.training.head_fit import OTHER_ROWS, FittedHead, fit_head
from aebgpu.pbp.training.ranks import Ranks

_EVEN_PULL = 2.0  # in nats, towards equal shares
_LEAST_SHARE = 0.04  # a view with less is not worth its time in every prediction


def finish(model: Model, feed: Feed, ranks: Ranks, with_head: bool, thorough: bool = True) -> Model:
    """A checkpoint on the way need not be `thorough`: it then has no head, and takes no pass over the rows."""
    views = model.ensemble.views
    model = dataclasses.replace(model, ensemble=Ensemble.even(views, model.likelihood.span), watch=Watch())
    held = feed.held_out
    sample = feed.sample(OTHER_ROWS)
    sources = [_left_out(view, held) for view in views] if len(held) else []
    units = [model.likelihood.unit(source.var) for source in sources]
    sources = [_pooled([source], torch.tensor([unit])) for source, unit in zip(sources, units, strict=True)]
    with serial_blas(), serial_torch():
        fitted = fit_head(model, sample) if with_head and thorough else None
        model = model.with_ensemble(head=fitted and fitted.head)
        if not len(held):
            return model.knowing_its_ignorance(sample.inputs)
        if fitted:
            sources.append(_as_source(fitted, sources[0]))
        targets = held.targets.cpu()
        weight = held.weights.cpu().double()
        weight = weight * (weight.sum() / weight.square().sum() / feed.rows_a_unit)
        shares = _best_shares(sources, fitted is not None, model.likelihood, targets, weight)
    model = _with_shares(model, shares, units)
    others = _others(model.ensemble, held, model.likelihood.located)
    with serial_blas(), serial_torch():
        own = _member(sources, shares, fitted is not None, model.likelihood.located)._replace(
            doubt=_doubt(model.ensemble, sources, shares)
        )
        held_out = HeldOut(own, *others, len(held.fold_sizes), targets, weight)
        likelihood = model.likelihood.calibrated(held_out)
        model = dataclasses.replace(
            model, likelihood=likelihood, watch=_watch(model, likelihood, sources, shares, held_out)
        )
    model = model.knowing_its_ignorance(sample.inputs)
    if not thorough:
        return model
    return dataclasses.replace(model, likelihood=likelihood.balanced(lambda term: _total(term, model, feed, ranks)))


def _left_out(view: View, held: Encoded) -> Outputs:
    """What the view predicts for each held-out row without it, on the CPU, as if there were one member."""
    mean, var = predict(view.stack, Visits(held.left_out(view.inputs, len(view.mean)))).cpu()
    log_noise = base_noise(view.noise).log().float().cpu()[:, None].expand(-1, mean.shape[1], -1)

    def joined(by_member: Tensor) -> Tensor:
        return torch.cat([by_member[fold, :size] for fold, size in enumerate(held.fold_sizes)])[None]

    return Outputs(joined(mean), joined(var), joined(log_noise), mean.new_zeros(()))


def _as_source(fitted: FittedHead, like: Outputs) -> Outputs:
    mean = torch.zeros_like(like.mean)
    var = torch.zeros_like(like.var)
    mean[0, :, : fitted.head.outputs] = fitted.left_out_mean
    var[0, :, : fitted.head.outputs] = fitted.left_out_var
    return Outputs(mean, var, torch.full_like(like.log_noise, math.log(fitted.head.posterior.noise)), like.doubt)


def _pooled(sources: list[Outputs], shares: Tensor) -> Outputs:
    """As `Ensemble.pool` does for familiar rows."""

    def total(values: list[Tensor], factors: Tensor) -> Tensor:
        return torch.as_tensor(sum(factor * value for factor, value in zip(factors, values, strict=True)))

    mean, var, log_noise, doubt = (list(each) for each in zip(*sources, strict=True))
    return Outputs(total(mean, shares), total(var, shares.square()), total(log_noise, shares), doubt[0])


def _of_views(sources: list[Outputs], shares: Tensor) -> Outputs:
    """Where the last source is the head. If it has all the share, the first view stands in."""
    of_views = shares[:-1] + 1e-6 * (torch.arange(len(shares) - 1) == 0)
    return _pooled(sources[:-1], of_views / of_views.sum())


def _member(sources: list[Outputs], shares: Tensor, has_head: bool, located: int) -> Outputs:
    outputs = _pooled(sources, shares)
    if not has_head or located == outputs.mean.shape[-1]:
        return outputs
    of_noise = _of_views(sources, shares).mean[..., located:]
    return outputs._replace(mean=torch.cat([outputs.mean[..., :located], of_noise], -1))


def _doubt(ensemble: Ensemble, sources: list[Outputs], shares: Tensor) -> Tensor:
    if ensemble.head is None:
        return torch.zeros_like(sources[0].mean[0, :, :1])
    head = sources[-1]
    difference = ensemble.difference(head.mean[0, :, : ensemble.head.outputs], _of_views(sources, shares).mean)
    own_doubt, dispute = ensemble.head.doubts(head.var[0, :, :1], difference)
    return own_doubt + dispute.square()


def _best_shares(
    sources: list[Outputs], has_head: bool, likelihood: Likelihood, targets: Tensor, weight: Tensor
) -> Tensor:
    """Those with the lowest held-out loss, under a Dirichlet prior. The best one is never left out."""
    if len(sources) == 1:
        return torch.ones(1, dtype=torch.float32)
    rows = weight.sum()

    @torch.enable_grad()
    def loss(logits: np.ndarray) -> tuple[float, np.ndarray]:
        leaf = torch.tensor(logits, dtype=torch.float32, requires_grad=True)
        held_out = likelihood.loss(
            _member(sources, leaf.softmax(0), has_head, likelihood.located), targets[None], (weight / rows)[None]
        )[0]
        value = (rows * held_out - _EVEN_PULL * leaf.log_softmax(0).mean()) / rows.sqrt()
        return value.item(), torch.autograd.grad(value, leaf)[0].double().nan_to_num().numpy()

    bounds = [(-4, 4)] * len(sources)
    options = {"maxfun": 15, "gtol": 0.003}
    best = optimize.minimize(loss, np.zeros(len(sources)), jac=True, method="L-BFGS-B", bounds=bounds, options=options)
    shares = torch.tensor(best.x, dtype=torch.float32).softmax(0)
    shares[shares < _LEAST_SHARE] = 0
    return shares / shares.sum()


def _with_shares(model: Model, shares: Tensor, units: list[float]) -> Model:
    """If the head has it all, the first view stays on, for a stream to come back to."""
    of_views = shares[: len(model.ensemble.views)].double()
    head_share = shares[len(of_views) :].sum().item()
    if not of_views.any():
        of_views[0] = 1
    return model.with_ensemble(
        shares=tuple((of_views / of_views.sum() * of_views.new_tensor(units)).tolist()), head_share=head_share
    )


def _others(ensemble: Ensemble, held: Encoded, located: int) -> tuple[Tensor, Tensor]:
    """The mean and the variance of the means that each held-out row gets from the members that have fitted it."""
    members = ensemble.members
    owners = torch.arange(len(held.fold_sizes)).repeat_interleave(torch.tensor(held.fold_sizes))
    others = torch.empty(2, len(held), located, dtype=torch.float32)

    def fill(rows: slice) -> None:
        mean = ensemble(held.inputs[rows], predict_all).mean[..., :located].cpu()
        is_other = (torch.arange(members)[:, None] % len(held.fold_sizes) != owners[rows])[..., None]
        count = is_other.sum(0)
        others[0, rows] = (mean * is_other).sum(0) / count.clamp(min=1)
        others[1, rows] = ((mean - others[0, rows]) * is_other).square().sum(0) / (count - 1).clamp(min=1)

    _for_blocks(fill, held, members * located)
    return others[0], others[1]


def _watch(model: Model, likelihood: Likelihood, sources: list[Outputs], shares: Tensor, held_out: HeldOut) -> Watch:
    """As if a stream had met the held-out rows."""

    def residuals(outputs: Outputs) -> Tensor:
        return likelihood.residuals(*pooled(outputs, likelihood.located), held_out.targets).double()

    rows = held_out.weight.sum().item()
    usual_loss = (held_out.weight @ residuals(held_out.own).square().mean(1)).item() / rows
    if model.ensemble.head is None:
        return Watch(rows, usual_loss)
    of_views = _of_views(sources, shares)
    dispute = (held_out.weight @ (residuals(of_views) - residuals(sources[-1])).square().mean(1)).item()
    return Watch(rows, usual_loss, 0.0, dispute, model.ensemble.head.posterior.rows)


def _total(term: Callable[[Outputs, Tensor, Tensor], Tensor], model: Model, feed: Feed, ranks: Ranks) -> Tensor:
    """The sum of `term` over all the training rows, in a fixed order."""
    parts: dict[tuple[int, int], Tensor] = {}
    for index, chunk in enumerate(feed.chunks(0)):
        encoded = chunk.encoded
        weights = encoded.weights

        def add(rows: slice, index: int = index, encoded: Encoded = encoded, weights: Tensor = weights) -> None:
            outputs = model.ensemble(encoded.inputs[rows], predict_all)
            parts[index, rows.start] = term(outputs, encoded.targets[rows], weights[rows])

        _for_blocks(add, encoded, 64 * model.likelihood.located)
    own = torch.stack([parts[key] for key in sorted(parts)]).sum(0).cpu()
    return torch.stack(ranks.gather(own)).sum(0)


def _for_blocks(function: Callable[[slice], None], encoded: Encoded, numbers: int) -> None:
    device = encoded.inputs.device
    blocks = arrays.blocks(len(encoded), (encoded.inputs.shape[1] + 1024 + 8 * numbers) // 4, device)
    on_all_cores([functools.partial(function, rows) for rows in blocks], device)
