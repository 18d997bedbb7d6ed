"""The map between a model and the fields of format version 2. To rename an attribute, map its field to it."""

from typing import Any, TypeVar

import torch
from torch import Tensor

from aebgpu.kernels.encoding import SEGMENTS, Encoding
from aebgpu.kernels.stack import Shape
from aebgpu.pbp.inputs.categories import Category
from aebgpu.pbp.inputs.columns import Columns
from aebgpu.pbp.inputs.ignorance import Ignorance
from aebgpu.pbp.inputs.kinds import Column, Date, Duration, LeftOut, Number, TimeOfDay
from aebgpu.pbp.inputs.moments import Moments
from aebgpu.pbp.inputs.scaling import Scaling
from aebgpu.pbp.likelihoods.base import Likelihood
from aebgpu.pbp.model import Mass, Model, Watch
from aebgpu.pbp.networks.ensemble import Ensemble
from aebgpu.pbp.networks.head import Features, Head, Posterior
from aebgpu.pbp.networks.view import View

Fields = dict[str, Any]
Defined = TypeVar("Defined")

Names = dict[str, str]
"""For each of a record's fields in the file, the attribute that holds it."""


def _same(*names: str) -> Names:
    return {name: name for name in names}


_ENCODING = _same(
    "source", "level", "shift", "factor", "whitener", "segments", "least_rank", "tents", "tent_ends", "limit"
)
_SCALING = _same("variance", "group", "scale", "rows")
_MOMENTS = _same("weight", "mean", "scatter", "low", "high")
_VIEW = _same("mean", "var", "noise", "column_var", "later_var", "prior", "factors", "power", "absorbed")
_FEATURES = _same("basis", "offset", "frequencies")
_POSTERIOR = _same("prior", "band", "noise", "mean", "root", "square", "rows")
_MASS = _same("rows", "weight", "unit")
_WATCH = _same("rows", "usual_loss", "alarm", "dispute", "tuned_at")
_IGNORANCE = _same("of_gap", "of_unseen", "explained", "centre", "inverse_above", "inverse_below")
_COLUMNS: dict[type[Column], Names] = {
    LeftOut: _same("name", "reason"),
    Number: _same("name"),
    Duration: _same("name"),
    TimeOfDay: _same("name"),
    Date: _same("name", "cycles"),
    Category: _same("name", "names", "flags", "keeps_case", "tallies"),
}


def of_model(model: Model) -> Fields:
    ensemble = model.ensemble
    return {
        "columns": {
            "count": model.columns.count,
            "named": model.columns.named,
            "typed": [{"kind": each.kind} | _named(each, _COLUMNS[type(each)]) for each in model.columns.typed],
        },
        "encoding": _named(model.scaling.encoding, _ENCODING),
        "scaling": _named(model.scaling, _SCALING),
        "seen": _named(model.scaling.seen, _MOMENTS),
        "views": [  # version 2 has a coupling, which nothing reads any more
            {"sizes": view.shape.sizes, "share": share, "coupling": 1.0} | _named(view, _VIEW)
            for view, share in zip(ensemble.views, ensemble.shares, strict=True)
        ],
        "head": None if ensemble.head is None else _of_head(ensemble.head, ensemble.head_share),
        "likelihood": {"name": model.likelihood.name, "state": model.likelihood.state()},
        "seed": model.seed,
        "turns": model.turns,
        "mass": _named(model.mass, _MASS),
        "watch": _named(model.watch, _WATCH),
        "ignorance": _named(model.ignorance, _IGNORANCE),
    }


def to_model(fields: Fields) -> Model:
    kind = defined(Likelihood.by_name, fields["likelihood"]["name"])
    likelihood = kind.from_state(fields["likelihood"]["state"])
    columns = _to_columns(fields["columns"])
    encoding = Encoding(**_attributes(fields["encoding"], _ENCODING))
    seen = Moments(**_attributes(fields["seen"], _MOMENTS))
    scaling = Scaling(encoding, seen=seen, **_attributes(fields["scaling"], _SCALING))
    ensemble = _to_ensemble(fields["views"], fields["head"], likelihood)
    mass = Mass(**_attributes(fields["mass"], _MASS))
    watch = Watch(**_attributes(fields["watch"], _WATCH))
    ignorance = Ignorance(**_attributes(fields["ignorance"], _IGNORANCE))
    model = Model(columns, scaling, ensemble, likelihood, fields["seed"], fields["turns"], mass, watch, ignorance)
    _check_encoding(encoding, len(columns.levels))
    for view in ensemble.views:
        _check_view(view, model)
    return model


def defined(classes: dict[str, Defined], name: str) -> Defined:
    """The class that a file names."""
    if name not in classes:
        raise ImportError(f"The model needs {name!r}. Import the module that defines it first, or upgrade aebgpu.")
    return classes[name]


def _of_head(head: Head, share: float) -> Fields:
    return {
        "share": share,
        "familiar": head.familiar,
        "features": _named(head.features, _FEATURES),
        "posterior": _named(head.posterior, _POSTERIOR),
    }


def _to_columns(fields: Fields) -> Columns:
    kinds = {kind.kind: kind for kind in _COLUMNS}
    typed = []
    for column in fields["typed"]:
        kind = kinds[column["kind"]]
        typed.append(kind(**_attributes(column, _COLUMNS[kind])))
    return Columns(fields["count"], fields["named"], tuple(typed))


def _to_ensemble(of_views: list[Fields], of_head: Fields | None, likelihood: Likelihood) -> Ensemble:
    views = tuple(View(Shape(tuple(view["sizes"]), likelihood.kind), **_attributes(view, _VIEW)) for view in of_views)
    shares = tuple(view["share"] for view in of_views)
    if of_head is None:
        return Ensemble(views, shares, span=likelihood.span)
    features = Features(**_attributes(of_head["features"], _FEATURES))
    posterior = Posterior(**_attributes(of_head["posterior"], _POSTERIOR))
    return Ensemble(views, shares, Head.of(features, posterior, of_head["familiar"]), of_head["share"], likelihood.span)


def _named(record: Any, names: Names) -> Fields:
    return {name: getattr(record, attribute) for name, attribute in names.items()}


def _attributes(fields: Fields, names: Names) -> dict[str, Any]:
    values = {attribute: fields[name] for name, attribute in names.items()}
    return {attribute: tuple(value) if isinstance(value, list) else value for attribute, value in values.items()}


def _check_encoding(encoding: Encoding, features: int) -> None:
    """The kernels trust these shapes and indices, and those of the views."""
    plain = encoding.plain
    whitened = len(encoding.whitener)
    _expect(torch.int64, source=(encoding.source, plain), tent_ends=(encoding.tent_ends, encoding.ranked))
    _expect(
        torch.float64, level=(encoding.level, plain), shift=(encoding.shift, plain), factor=(encoding.factor, plain)
    )
    _expect(
        torch.float32,
        whitener=(encoding.whitener, whitened, whitened),
        segments=(encoding.segments, encoding.ranked, 3, SEGMENTS),
        limit=(encoding.limit, plain),
        least_rank=(encoding.least_rank, encoding.ranked),
        tents=(encoding.tents, 4, encoding.tent_ends[-1:].sum()),
    )
    tents = encoding.tent_ends.diff(prepend=torch.zeros(1, dtype=torch.int64))
    are_features = (encoding.source >= 0) & (encoding.source < features)
    are_counts = (tents >= 0) & (tents < SEGMENTS)
    if not (are_features.all() and are_counts.all()) or max(whitened, encoding.ranked) > plain:
        raise ValueError("the encoding points outside the inputs")


def _check_view(view: View, model: Model) -> None:
    shape = view.shape
    members = model.ensemble.members
    are_sizes = len(shape.sizes) >= 3 and all(type(size) is int and size > 0 for size in (*shape.sizes, members))
    if not are_sizes or view.inputs > model.scaling.encoding.width or shape.sizes[-1] != model.likelihood.outputs:
        raise ValueError(f"the layer sizes are {shape.sizes}")
    _expect(torch.float32, mean=(view.mean, members, shape.weights), var=(view.var, members, shape.weights))
    _expect(
        torch.float64,
        noise=(view.noise, members, shape.noises, 2),
        prior=(view.prior, members, 2),
        factors=(view.factors, members, 3, shape.weights if view.factors.numel() else 0),
    )
    if not (view.mean.isfinite().all() and (view.var > 0).all() and (view.noise > 0).all()):
        raise ValueError("a mean is not finite, or a variance is not positive")


def _expect(dtype: torch.dtype, **wanted: tuple[Tensor, *tuple[Any, ...]]) -> None:
    for name, (tensor, *shape) in wanted.items():
        if tensor.dtype != dtype or list(tensor.shape) != shape:
            raise ValueError(f"{name} is {tensor.dtype} of shape {tuple(tensor.shape)}")
