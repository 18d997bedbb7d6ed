"""What a stream does besides the views' one pass. Each row first tests the model, and is then learnt.

The tests recalibrate it, reweigh the head against the views, and tell when the data's rule has changed.
"""

import dataclasses

import torch
from torch import Tensor

from aebgpu.ops.pbp.predict import predict_all
from aebgpu.pbp.inputs import arrays
from aebgpu.pbp.inputs.arrays import CPU
from aebgpu.pbp.likelihoods.base import pooled
from aebgpu.pbp.model import Model, Watch
from aebgpu.pbp.networks.ensemble import Parts
from aebgpu.pbp.networks.head import Evidence, Head
from aebgpu.pbp.threads import serial_torch
from aebgpu.pbp.training.data import Data
from aebgpu.pbp.training.feed import Encoded
from aebgpu.pbp.training.head_fit import blind_head
from aebgpu.pbp.training.ranks import Ranks
from aebgpu.pbp.training.settings import Settings
from aebgpu.pbp.training.statistics import tallies_of

_MOST_TESTED = 1024  # rows of one call
_MEMORY = 300  # rows, of the calibration and the head's share
_LEAST_MEMORY = 10
_MOST_SURPRISE = 5.0  # a row's loss counts as at most this many usual ones
_TOLERATED = 2.0  # usual losses a row
_ALARM = 40.0
_PULL_TO_HEAD = 0.3  # usual losses a row, where the views lurch
_ROWS_KEPT = 5  # the worth of what the head keeps after a change
_TUNING_GROWTH = 1.25
_MANY_ROWS = 256  # from which a new posterior is quicker than updating the old one


def tested(model: Model, data: Data, settings: Settings, ranks: Ranks) -> Model:
    """The model after it has been tested on the rows. A new one only gets its head."""
    if not model.turns:
        return model.with_ensemble(head=blind_head(model), head_share=0.5) if settings.head else model
    if not settings.validation_fraction or model.likelihood.is_degenerate:
        return model
    if model.likelihood.hides_a_bias and model.ensemble.head is not None:  # whose least squares keep the total
        watch = model.watch._replace(rows=0.0)
        model = dataclasses.replace(model, likelihood=model.likelihood.uncalibrated(), watch=watch)
        model = model.with_ensemble(head_share=1.0)
    step = len(data) * ranks.count // _MOST_TESTED + 1
    rows = Encoded.of(data.read(slice(0, len(data), step), model.device), model, [0])
    if ranks.distributed:
        rows = Encoded.joined(ranks.gather(rows.part(slice(None)).to(CPU)), [0]).to(model.device)
    weight = rows.weights.double().clamp(max=1)

    parts = model.ensemble.parts(rows.inputs, predict_all)
    outputs = model.ensemble.pool(parts)
    memory = min(max(model.watch.rows, _LEAST_MEMORY), _MEMORY)
    rates = weight / (weight.sum() + memory)
    likelihood = model.likelihood
    losses = likelihood.residuals(*pooled(outputs, likelihood.located), rows.targets).square().mean(1)
    watch = _watched(model.watch, losses, outputs.doubt.mean(1), weight)
    model = dataclasses.replace(model, likelihood=likelihood.adapted(outputs, rows.targets, rates), watch=watch)
    if model.ensemble.head is not None:
        model = _reweighed(model, model.ensemble.head, parts, rows.targets, weight, rates)
    return _after_a_change(model, settings) if watch.alarm > _ALARM and settings.retention < 1 else model


def learnt(model: Model, data: Data, ranks: Ranks) -> Model:
    """The model after its head and its categories have learnt the rows."""
    if (head := model.ensemble.head) is not None:
        with serial_torch():
            model = _head_learnt(model, head, data, ranks)
    if data.tally_folds is None and (old := model.columns.tallies):
        new = tallies_of(model.columns, list(old), data, model.likelihood, model.mass, ranks)
        columns = model.columns.with_tallies({place: old[place] + new[place].to(model.device) for place in old})
        model = dataclasses.replace(model, columns=columns)
    return model


def _watched(watch: Watch, losses: Tensor, doubt: Tensor, weight: Tensor) -> Watch:
    """Page's cumulative sum of the losses over the usual one. A row that the model doubted is no surprise."""
    rows, usual, alarm, *_ = watch
    for loss, excuse, count in torch.stack([losses.double(), doubt.double(), weight], 1).tolist():
        if rows >= _LEAST_MEMORY:
            alarm = max(alarm + count * (min(loss / (usual + excuse + 1e-30), _MOST_SURPRISE) - _TOLERATED), 0)
        rows += count
        if alarm < _ALARM / 4:  # a change must not become the usual before it is noticed
            usual += (loss - usual) * count / min(rows, _MEMORY)
    return watch._replace(rows=rows, usual_loss=usual, alarm=alarm)


def _reweighed(model: Model, head: Head, parts: Parts, targets: Tensor, weight: Tensor, rates: Tensor) -> Model:
    """The head's share by recursive least squares, and its familiar variance as a multiple of the recent mean."""
    assert parts.head_mean is not None
    head_var = parts.head_factor.square().sum(1, keepdim=True)
    mean, var = (each[..., : head.outputs].mean(0) for each in (parts.mean, parts.var))
    of_views = model.likelihood.residuals(mean, var, targets)
    difference = of_views - model.likelihood.residuals(parts.head_mean, head_var, targets)
    terms = [(difference * of_views).mean(1), difference.square().mean(1)]
    sums = [
        *(weight @ term.double() for term in terms),
        weight.sum(),
        rates @ (2 * head_var[:, 0].double() - head.familiar),
    ]
    agreement, new_dispute, rows, more_familiar = torch.stack(sums).tolist()

    pull = _PULL_TO_HEAD * rows * model.watch.usual_loss * model.likelihood.is_skewed
    agreement += pull
    new_dispute += pull
    dispute = model.watch.dispute * _MEMORY / (_MEMORY + rows) + 1e-30
    firmness = dispute + model.watch.usual_loss
    share = min(max((model.ensemble.head_share * firmness + agreement) / (firmness + new_dispute), 0.0), 1.0)
    head = dataclasses.replace(head, familiar=head.familiar + more_familiar)
    model = dataclasses.replace(model, watch=model.watch._replace(dispute=dispute + new_dispute))
    return model.with_ensemble(head=head, head_share=share)


def _after_a_change(model: Model, settings: Settings) -> Model:
    """The weights keep their means, and are as free to move as at the start."""
    views = tuple(view.restarted(settings.prior_var) for view in model.ensemble.views)
    head = model.ensemble.head
    if head is not None:
        evidence = head.posterior.evidence
        faded = evidence.times(_ROWS_KEPT / max(evidence.rows, _ROWS_KEPT))
        posterior = head.posterior.tuned(faded, rounds=0)
        head = Head.of(head.features, posterior, head.familiar)
    model = dataclasses.replace(model, likelihood=model.likelihood.uncalibrated(), watch=Watch())
    return model.with_ensemble(views=views, head=head, head_share=0.0 if head is None else 0.5)


def _head_learnt(model: Model, head: Head, data: Data, ranks: Ranks) -> Model:
    def read(rows: slice) -> tuple[Tensor, Tensor, Tensor]:
        encoded = Encoded.of(data.read(rows, model.device), model, [0])
        outputs = model.likelihood.as_outputs(encoded.targets)
        return head.features(encoded.inputs).cpu().double(), outputs.cpu().double(), encoded.weights.cpu().double()

    posterior = head.posterior
    is_due = posterior.rows + len(data) * ranks.count >= _TUNING_GROWTH * model.watch.tuned_at
    if not (is_due or ranks.distributed or len(data) > _MANY_ROWS):
        return model.with_ensemble(head=Head.of(head.features, posterior.updated(*read(slice(None))), head.familiar))

    blocks = arrays.blocks(len(data), max(len(head.matrix), model.scaling.encoding.width))
    new = Evidence.total(Evidence.of(*read(rows)) for rows in blocks)
    evidence = Evidence.total([posterior.evidence, *ranks.gather(new)])
    posterior = posterior.tuned(
        evidence, rounds=0 if evidence.rows < _LEAST_MEMORY or model.likelihood.is_degenerate else 3
    )
    model = dataclasses.replace(model, watch=model.watch._replace(tuned_at=evidence.rows))
    return model.with_ensemble(head=Head.of(head.features, posterior, head.familiar))
