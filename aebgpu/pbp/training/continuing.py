"""From a fitted model and more rows to the model at which their training starts."""

import dataclasses

import torch

from aebgpu.pbp.inputs.scaling import Scaling
from aebgpu.pbp.model import Model
from aebgpu.pbp.networks.head import Head, Posterior
from aebgpu.pbp.networks.view import Affine
from aebgpu.pbp.records import map_tensors
from aebgpu.pbp.training import recipe
from aebgpu.pbp.training.data import Data
from aebgpu.pbp.training.head_fit import blind_head
from aebgpu.pbp.training.ranks import Ranks
from aebgpu.pbp.training.settings import Settings
from aebgpu.pbp.training.start import SETTLED_ROWS, Given, device_for, start, training_data
from aebgpu.pbp.training.statistics import feature_moments, sample_of, target_moments, with_crossed_tallies

_SMALL_FIT = 200
_MOST_NEW = 0.01
_RESCALE_GROWTH = 1.25
_STALE_RATIO = 4.0
_NOISE_RETENTION = 0.2


def continued(model: Model, given: Given, ranks: Ranks) -> tuple[Model, Data]:
    """A stream's rows add to the earlier ones, and those of a warm start replace them."""
    settings = given.settings
    _check_same_design(model, settings)
    rows = sum(ranks.gather(len(given.y)))
    if not given.streaming and settings.ramps and _has_outgrown(model, given, rows, ranks):
        blank = map_tensors(given.likelihood.unseeing().uncalibrated(), torch.Tensor.cpu)
        given = given._replace(likelihood=blank)
        afresh, data = start(given, model.seed, ranks)
        return dataclasses.replace(afresh, turns=model.turns), data

    columns = model.columns.grown(given.source, ranks.gather_from)
    data, mass = training_data(given, columns, ranks.attempt(lambda: columns.read(given.source)), ranks)
    if not given.streaming:
        columns = with_crossed_tallies(columns, list(columns.tallies), data, given.likelihood, mass, ranks)
    shapes = [view.shape for view in model.ensemble.views]
    device = device_for(given, shapes, model.ensemble.members, rows, ranks)
    if columns is not model.columns:
        model = dataclasses.replace(model, columns=map_tensors(columns, lambda tensor: tensor.to(model.device)))
    model = model.to(device)

    is_settled = recipe.style(settings, model.mass.rows, young=True).robust and model.scaling.rows >= SETTLED_ROWS
    seen = feature_moments(data, model.columns, device, ranks, model.scaling if is_settled else None)
    likelihood = model.likelihood if given.streaming else model.likelihood.unseeing()
    model = dataclasses.replace(
        model,
        scaling=dataclasses.replace(model.scaling, seen=model.scaling.seen.merge(seen) if given.streaming else seen),
        likelihood=likelihood.seeing(target_moments(data, ranks)),
        mass=model.mass.merge(mass) if given.streaming else mass,
        ignorance=model.ignorance.reaching(seen),
    )
    is_due = model.mass.rows >= _RESCALE_GROWTH * model.scaling.rows or model.likelihood.is_stale
    return (rescaled(model, settings) if is_due or not given.streaming else model), data


def _has_outgrown(model: Model, given: Given, rows: int, ranks: Ranks) -> bool:
    """Whether a warm start's rows are enough for a new fit, and would be cramped by the encoding of the first."""
    columns = model.columns
    is_alike = getattr(given.source, "names", None) == (columns.names if columns.named else None)
    if not is_alike or 2 * rows < model.scaling.rows:
        return False
    table = ranks.attempt(lambda: columns.read(given.source))
    if 2 * model.scaling.rows <= min(rows, 2 * _SMALL_FIT):
        return True
    on_host = map_tensors(columns, torch.Tensor.cpu)
    sample, _ = sample_of(Data(table, given.y, given.weight), on_host, ranks)
    is_new = map_tensors(model.ignorance, torch.Tensor.cpu).is_new(sample)
    return bool(is_new.float().mean() > _MOST_NEW) or not model.scaling.suits(sample)


def rescaled(model: Model, settings: Settings) -> Model:
    """The same function, as nearly as can be, on the scales that the rows so far call for.

    What the views have learnt from a handful of rows, or from a constant target, is worth less than the prior.
    Converting it would tie the prior to a scale that was wrong.
    """
    is_young = model.scaling.rows < SETTLED_ROWS
    was_constant = model.likelihood.is_degenerate
    scaling = model.scaling.following(model.mass.rows, recipe.style(settings, model.mass.rows, young=True))
    likelihood, outputs = model.likelihood.rescaled()
    if is_young or was_constant:
        likelihood = likelihood.uncalibrated()
    inputs = _change(model.scaling, scaling)

    views = model.ensemble.views
    if was_constant:
        views = tuple(view.restarted(settings.prior_var) for view in views)
    elif not is_young:
        views = tuple(view.converted(inputs, outputs, settings.prior_var) for view in views)
    if settings.retention < 1:  # the early errors are no guide to the noise any more
        views = tuple(view.forgotten(1, _NOISE_RETENTION, settings.prior_var) for view in views)
    model = dataclasses.replace(model, scaling=scaling, likelihood=likelihood)
    head = model.ensemble.head and _converted_head(
        model, model.ensemble.head, inputs, outputs, is_young or was_constant
    )
    watch = model.watch._replace(tuned_at=0.0)
    if outputs is not None:
        factor = outputs.ratio.square().mean().item()
        watch = watch._replace(usual_loss=watch.usual_loss * factor, dispute=watch.dispute * factor)
    if was_constant:
        watch = watch._replace(rows=0.0)
    return dataclasses.replace(model, watch=watch).with_ensemble(views=views, head=head).knowing_its_ignorance()


def _change(old: Scaling, new: Scaling) -> Affine:
    """Of the plain inputs. One that was constant was zero."""
    before = old.encoding
    after = new.encoding
    ratio = torch.where((before.factor > 0) & (after.factor > 0), after.factor / before.factor, 1)
    return Affine(ratio, (before.shift - after.shift) * after.factor)


def _converted_head(model: Model, head: Head, inputs: Affine, outputs: Affine | None, is_young: bool) -> Head:
    """Its features stay as they are, unless they were made for a scale that has proved to be far out."""
    features = head.features.converted(inputs)
    if not len(model.scaling.encoding.whitener):
        stretch = features.basis.abs().amax(0) * model.scaling.scale
        if ((stretch > _STALE_RATIO) | (stretch < 1 / _STALE_RATIO)).any():
            return blind_head(model)
    posterior = head.posterior
    if outputs is None:
        return Head.of(features, posterior, head.familiar)
    factor = 1.0 if is_young else outputs.ratio.square().mean().item()
    posterior = Posterior.given(
        posterior.evidence.converted(outputs), posterior.prior * factor, posterior.band, posterior.noise * factor
    )
    return Head.of(features, posterior, head.familiar * factor)


def _check_same_design(model: Model, settings: Settings) -> None:
    views = model.ensemble.views
    for what, before, now in (
        ("hidden_layer_sizes", views[0].shape.sizes[1:-1] if len(views) == 1 else "auto", settings.hidden_layer_sizes),
        ("n_estimators", model.ensemble.members, settings.n_estimators),
        ("refine_prior", views[0].factors.numel() > 0, settings.refine_prior),
    ):
        if now is not None and before != now:
            raise cannot_go_on(what, before, now)


def cannot_go_on(what: str, before: object, now: object) -> ValueError:
    return ValueError(
        f"The model was fitted with {what} {before}, and cannot go on with {now}. "
        "Restore it, or start again with fit and warm_start=False."
    )
