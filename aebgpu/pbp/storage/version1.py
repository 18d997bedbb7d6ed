"""Files of format version 1, as the fields of version 2: one view, without ramps or a head."""

import math
from typing import Any

import torch
from torch import Tensor

from aebgpu.kernels.encoding import GAP, NUMBER, SEGMENTS

Fields = dict[str, Any]

_NEW_PARAMETERS = {"ramps": False, "relevance": False, "head": False}
_DEFAULTS = {
    "hidden_layer_sizes": [50],
    "n_epochs": 40,
    "n_estimators": 8,
    "batch_size": "auto",
    "retention": 0.15,
    "average": True,
    "whiten": True,
    "same_units": False,
    "validation_fraction": 0.125,
    "refine_prior": False,
    "prior_var": 0.5,
    "init_scale": 3.0,
    "input_scale": 0.5,
    "heteroscedastic": True,
    "random_state": None,
}
_CLASSIFIER_DEFAULTS = _DEFAULTS | {"whiten": False, "prior_var": 2.0, "init_scale": 6.0}


def upgraded(header: Fields, tensors: dict[str, Tensor]) -> Fields:
    old = header["numbers"] | tensors
    description = header["description"]
    is_regression = header["likelihood"] in ("gaussian", "heteroscedastic")
    parameters = description["parameters"] | _NEW_PARAMETERS | ({"target": "real"} if is_regression else {})
    members = len(old["posterior.mean"])
    view = {
        "sizes": header["sizes"],
        "share": 1.0,
        **{name: old[f"posterior.{name}"] for name in ("mean", "var", "noise", "prior", "factors", "absorbed")},
        "column_var": torch.ones(members, header["sizes"][0], dtype=torch.float32),
        "later_var": 1.0,
        "power": 0.0,
    }
    model = {
        **_inputs(old, description, parameters["input_scale"]),
        "views": [view],
        "head": None,
        "likelihood": _regression(old, header) if is_regression else _classes(old, description),
        "seed": old["posterior.seed"],
        "turns": old["posterior.turns"],
        "mass": {"rows": old["seen.rows"], "weight": old["seen.weight"], "unit": old["seen.weight"] / old["seen.rows"]},
        "watch": {"rows": 0.0, "usual_loss": 0.0, "alarm": 0.0, "dispute": 0.0, "tuned_at": 0.0},
    }
    names = "of_gap", "of_unseen", "explained", "centre", "inverse_above", "inverse_below"
    model["ignorance"] = {name: torch.zeros(model["columns"]["count"], dtype=torch.float64) for name in names}
    new_description = {
        "estimator": "PBPRegressor" if is_regression else "PBPClassifier",
        "parameters": parameters,
        **{name: description[name] for name in ("history", "best_epoch", "annotations")},
    }
    if "fit" not in description:
        return {"model": model, "description": new_description, "training": {}}
    fit = _fit(description["fit"], parameters, _DEFAULTS if is_regression else _CLASSIFIER_DEFAULTS, old)
    return {"model": model, "description": new_description | {"fit": fit}, "training": _training(old, view)}


def _inputs(old: Fields, description: Fields, scale: float) -> Fields:
    """The command line one-hot encoded text for itself, and kept its columns in the annotations."""
    width = len(old["scaling.x_shift"])
    names = description["feature_names"] or []
    typed = [{"kind": "number", "name": name} for name in names]
    plain = [(source, NUMBER) for source in range(width)]
    if table := _table(description):
        typed = [_column(column) for column in table["features"]]
        plain = [(source, level) for source, column in enumerate(table["features"]) for level in _levels(column)]
    sources = torch.tensor([source for source, _ in plain])
    first_inputs = torch.searchsorted(sources, sources.unique())
    scatter = old["seen.x_scatter"]
    scatter = scatter.diagonal() if scatter.ndim == 2 else scatter
    seen = _moments(old["seen.weight"], old["seen.x_mean"][first_inputs], scatter[first_inputs])
    return {
        "columns": {"count": len(typed) or width, "named": bool(typed), "typed": typed},
        "encoding": {
            "source": sources,
            "level": torch.tensor([level for _, level in plain], dtype=torch.float64),
            "shift": old["scaling.x_shift"],
            "factor": old["scaling.x_factor"],
            "whitener": old["scaling.whitener"].float(),
            "segments": torch.empty(0, 3, SEGMENTS, dtype=torch.float32),
            "least_rank": torch.empty(0, dtype=torch.float32),
            "tents": torch.empty(4, 0, dtype=torch.float32),
            "tent_ends": torch.empty(0, dtype=torch.int64),
            "limit": torch.full((width,), 1e6, dtype=torch.float32),
        },
        "scaling": {
            "variance": (scale**2 * (old["scaling.x_factor"] > 0)).float(),
            "group": torch.arange(width),
            "scale": scale,
            "rows": old["scaling.rows"],
        },
        "seen": dict(zip(("weight", "mean", "scatter", "low", "high"), seen, strict=True)),
    }


def _table(description: Fields) -> Fields | None:
    table = description["annotations"].get("table")
    is_ours = isinstance(table, dict) and table.keys() == {"features", "targets", "n_columns", "has_header"}
    return table if is_ours else None


def _column(column: Fields) -> Fields:
    if column["categories"] is None:
        return {"kind": "number", "name": column["name"]}
    names = [name for name in column["categories"] if name]
    folded = [name.casefold() for name in names]
    keeps_case = len(set(folded)) < len(names)
    return {
        "kind": "category",
        "name": column["name"],
        "names": names if keeps_case else folded,
        "flags": len(names),
        "keeps_case": keeps_case,
        "tallies": torch.empty(0, 0, 0, dtype=torch.float64),
    }


def _levels(column: Fields) -> list[float]:
    """The categories were sorted, so a gap, which was spelt "", came first."""
    categories = column["categories"]
    if categories is None:
        return [NUMBER]
    if "" in categories:
        return [GAP, *range(len(categories) - 1)]
    return list(range(len(categories)))


def _moments(weight: float, mean: Tensor, scatter: Tensor) -> Tensor:
    reach = torch.where(scatter > 0, torch.inf, 0)
    return torch.stack([torch.full_like(mean, weight), mean, scatter, mean - reach, mean + reach])


def _regression(old: Fields, header: Fields) -> Fields:
    zeros = torch.zeros_like(old["scaling.y_shift"])
    state = {
        "heteroscedastic": header["likelihood"] == "heteroscedastic",
        "target": "real",
        "flat": header["description"]["flat"],
        "shift": old["scaling.y_shift"],
        "scale": old["scaling.y_scale"],
        "varies": zeros + 1,
        "low": zeros - math.inf,
        "high": zeros + math.inf,
        "calibration": torch.stack(
            [
                zeros,
                zeros + 1,
                zeros + math.inf,
                old["posterior.tail"],
                zeros,
                zeros + 1,
                old["posterior.spread"],
                zeros,
            ]
        ),
        "seen": _moments(old["seen.weight"], old["seen.y_mean"], old["seen.y_scatter"]),
    }
    return {"name": "regression", "state": state}


def _classes(old: Fields, description: Fields) -> Fields:
    state = {"labels": description["classes"], "dtype": description["classes_dtype"]}
    if table := _table(description):
        state = {"labels": table["targets"][0]["categories"], "dtype": "|O"}
    return {"name": "classes", "state": state | {"sharpness": old["posterior.spread"].item()}}


def _fit(fit: Fields, parameters: Fields, defaults: Fields, old: Fields) -> Fields:
    return {
        "facts": {name: fit.get(name) for name in ("data", "earlier epochs", "earlier weights")},
        "parameters": parameters,
        "chosen": [name for name, default in defaults.items() if parameters.get(name, default) != default],
        "finished": bool(old["training.epoch"] >= fit["n_epochs"]),
    }


def _training(old: Fields, view: Fields) -> dict[str, Tensor]:
    state = {
        name: old[f"training.{name}"] for name in ("prior", "factors", "absorbed", "skipped", "noise_history", "losses")
    }
    state |= {"column_var": view["column_var"], "epochs_run": old["training.epoch"][None]}
    saved_as = ""
    for prefix in ("", "average_", "best_"):
        if f"training.{prefix}weights" in old:  # otherwise these networks were the ones before
            saved_as = prefix
        mean, var = old[f"training.{saved_as}weights"]
        state[f"{prefix}mean"] = mean
        state[f"{prefix}var"] = var
        state[f"{prefix}noise"] = old[f"training.{saved_as}noise"]
    return {f"0.{name}": tensor for name, tensor in state.items()}
