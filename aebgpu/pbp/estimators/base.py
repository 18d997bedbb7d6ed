"""What the regressor and the classifier share: fitting, the forward pass and saving."""

import contextlib
import copy
import dataclasses
import functools
import numbers
import os
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError

from aebgpu.ops import devices
from aebgpu.pbp import storage
from aebgpu.pbp.checks import flag, seed_from, whole
from aebgpu.pbp.estimators.functions import Functions
from aebgpu.pbp.estimators.module import ModelModule
from aebgpu.pbp.inputs import arrays
from aebgpu.pbp.inputs.arrays import Form
from aebgpu.pbp.inputs.columns import training_source
from aebgpu.pbp.inputs.frames import Frame
from aebgpu.pbp.likelihoods.base import Forward, Likelihood
from aebgpu.pbp.model import Model
from aebgpu.pbp.modes import ordinary_tensors
from aebgpu.pbp.threads import serial_torch
from aebgpu.pbp.training import fitting, recipe
from aebgpu.pbp.training.checkpoint import Checkpoint, identity
from aebgpu.pbp.training.continuing import continued
from aebgpu.pbp.training.data import NoUsableRow, checked_weights, usable_weights
from aebgpu.pbp.training.folds import units_of_groups
from aebgpu.pbp.training.loop import Job, Result
from aebgpu.pbp.training.ranks import Ranks
from aebgpu.pbp.training.settings import Settings
from aebgpu.pbp.training.start import Given, start

_NOT_SAVED = "device", "distributed", "checkpoint"  # they describe a machine, not a model
_NOT_OF_A_FIT = *_NOT_SAVED, "checkpoint_every", "verbose", "warm_start"
_OWN_TO_RANK = "device", "random_state", "verbose"
_FEW_ROWS = 32  # are not worth waking another core
_MAX_HISTORY = 1000  # earlier entries kept by a call that goes on, so that a long stream does not grow


class Call(NamedTuple):
    """The arguments of `fit` or `partial_fit`."""

    X: Any
    y: Any
    sample_weight: Any = None
    groups: Any = None
    streaming: bool = False
    classes: Any = None


class Targets(NamedTuple):
    """`y` as a likelihood takes it."""

    y: np.ndarray
    """(rows, targets)"""
    likelihood: Likelihood
    is_usable: np.ndarray | None = None
    """(rows,), if some must be left out."""


@dataclasses.dataclass(eq=False, repr=False)
class PBPEstimator(BaseEstimator):
    """A subclass supplies `_targets`, and the methods that predict."""

    hidden_layer_sizes: Any = "auto"
    _: dataclasses.KW_ONLY
    n_epochs: int | str = "auto"
    n_estimators: int | str = "auto"
    batch_size: int | str = "auto"
    retention: float = 0.1
    average: bool = True
    ramps: bool = True
    whiten: bool = True
    same_units: bool = False
    relevance: bool = True
    head: bool = True
    validation_fraction: float = 0.125
    refine_prior: bool = False
    prior_var: float = 0.5
    init_scale: float | str = "auto"
    input_scale: float = 0.5
    warm_start: bool = False
    checkpoint: storage.FilePath | None = None
    checkpoint_every: int = 1
    distributed: bool = False
    device: str | torch.device = "auto"
    random_state: Any = None
    verbose: bool = False

    by_name: ClassVar[dict[str, type["PBPEstimator"]]] = {}

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        PBPEstimator.by_name.setdefault(cls.__name__, cls)

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Train on the rows. If this fails or is interrupted, the model stays as it was.

        Parameters
        ----------
        X : DataFrame, array or sparse matrix of shape (rows, columns)
            A pandas or polars frame may hold numbers, text, categories, Booleans, dates, times and durations.
            NaN and None are gaps.
        y : array of shape (rows,), or (rows, targets) for a regression
        sample_weight : array of shape (rows,), optional
            How much each row counts beside the others. Only the ratios matter.
        groups : array of shape (rows,), optional
            The subject of each row. A subject's rows are held out together, so that the uncertainty is that for
            new subjects.
        """
        return self._train(Call(X, y, sample_weight, groups))

    def predict_distribution(self, X: Any) -> Any:
        """The predictive distribution of each row of `X`: a `Mixture` of a regressor, or a `Categorical`."""
        model, forward, rows, form = self._forward(X)
        with ordinary_tensors():
            return model.likelihood.distribution(forward, rows, form)

    @ordinary_tensors()
    def sample_functions(self, n_samples: int = 1, random_state: Any = None) -> Functions:
        """Draw `n_samples` functions from the posterior, as Thompson sampling needs: `f(X)` is joint across rows."""
        return Functions(self._fitted(), n_samples, random_state, self.device)

    @ordinary_tensors()
    def to_module(self) -> torch.nn.Module:
        """A copy that maps raw rows (..., columns) to a `Gaussian` (..., outputs), and is differentiable in them.

        That is of a regression's targets without their noise, or of a classifier's logits. The columns must be numbers.
        """
        return ModelModule(self._fitted())

    def save(self, path: storage.FilePath) -> None:
        """Write one safetensors file for `aebgpu.load`. If this fails, a file already at `path` stays as it was."""
        storage.write(path, storage.Contents(self._fitted(), self._describe(), {}))

    @ordinary_tensors()
    def export(self, path: storage.FilePath, level: float = 0.9) -> None:
        """Write an ONNX graph from the raw columns to the predictions, which needs neither torch nor aebgpu.

        Parameters
        ----------
        path : path
            If this fails, a file already there stays as it was.
        level : float
            The probability of a regression's interval, from `lower` to `upper`.
        """
        model = self._fitted()
        from aebgpu.pbp.estimators.export import export

        export(model, path, level)

    @property
    def device_(self) -> torch.device:
        """Where the fitted weights are."""
        return self._fitted().device

    @property
    def feature_importances_(self) -> np.ndarray:
        """(columns,): how much each column moves the prediction. They sum to one."""
        return self._fitted().importances.copy()

    @property
    def column_kinds_(self) -> dict[str, str]:
        """For each column's name, what it was taken for, or why it was left out."""
        columns = self._fitted().columns
        return {each.name: each.description for each in columns.typed} or dict.fromkeys(columns.names, "number")

    def _targets(self, call: Call, earlier: Likelihood | None, ranks: Ranks) -> Targets:
        """For a `call` that has been `_checked`. `earlier` is the likelihood of a model that goes on."""
        raise NotImplementedError

    # Fitting.

    @ordinary_tensors()
    @fitting.memory_advice()
    def _train(self, call: Call) -> Self:
        ranks = Ranks(flag("distributed", self.distributed))
        try:
            job = self._prepare(call, ranks)
        except NoUsableRow:
            if call.streaming and self._goes_on(call):  # the likelihood has said why
                return self
            raise
        draft = copy.copy(self) if self._goes_on(call) else self._unfitted()
        if call.streaming:
            with serial_torch() if len(job.data) <= _FEW_ROWS else contextlib.nullcontext():
                result = fitting.partial_fit(job, ranks)
        else:
            (result,) = fitting.fit([job], ranks, self.verbose, draft._checkpoint(job, ranks))
        self.__dict__ = draft._finish(result).__dict__  # in one step, which nothing can interrupt
        return self

    def _goes_on(self, call: Call) -> bool:
        return hasattr(self, "model_") and (call.streaming or self.warm_start)

    def _unfitted(self) -> Self:
        twin = copy.copy(self)
        twin.__dict__ = {name: value for name, value in vars(self).items() if not name.endswith("_")}
        return twin

    def _prepare(self, call: Call, ranks: Ranks) -> Job:
        """Check everything, and say where training starts."""
        earlier = self.model_ if self._goes_on(call) else None
        settings = ranks.attempt(self._settings)
        call = ranks.attempt(lambda: self._checked(call, earlier))
        if ranks.distributed:
            ranks.require_equal(self._shared_facts(call, earlier))
        y, likelihood, is_usable = self._targets(call, earlier.likelihood if earlier else None, ranks)
        weight = ranks.attempt(lambda: usable_weights(call.sample_weight, is_usable))
        given = Given(call.X, y, weight, call.groups, likelihood, settings, self.device, call.streaming)
        with serial_torch():
            model, data = continued(earlier, given, ranks) if earlier else start(given, self._seed(ranks), ranks)
        epochs = 1 if call.streaming else recipe.epochs(settings, model.mass.rows)
        return Job(model, data, settings, epochs, call.streaming)

    def _settings(self) -> Settings:
        settings = Settings.of(vars(self))
        flag("warm_start", self.warm_start)
        whole("checkpoint_every", self.checkpoint_every)
        if not isinstance(self.checkpoint, str | os.PathLike | None):
            raise ValueError(f"checkpoint must be the path of a file, or None, not {self.checkpoint!r}.")
        if self.distributed and settings.batch_size == 1:
            raise ValueError("The exact sweep, batch_size=1, cannot be distributed. Use batch_size='auto'.")
        return settings

    def _checked(self, call: Call, earlier: Model | None) -> Call:
        """With `X` as a source of rows, `y` on the host, the weights as an array or None, and the groups as keys."""
        if call.y is None:
            raise ValueError(f"{type(self).__name__} requires y to be passed, but the target y is None.")
        source = earlier.columns.source(call.X) if earlier else training_source(call.X)
        rows = source.shape[0]
        y = arrays.on_host(call.y)
        y_shape = arrays.shape_of(y)
        if y_shape[:1] != (rows,):
            found = y_shape[0] if y_shape else f"one {type(y).__name__}"
            raise ValueError(f"X and y have inconsistent numbers of samples: {rows} and {found}.")
        weight = checked_weights(call.sample_weight, rows)
        groups = None if call.groups is None else units_of_groups(call.groups, rows)
        return Call(source, y, weight, groups, call.streaming, call.classes)

    def _shared_facts(self, call: Call, earlier: Model | None) -> dict[str, str]:
        """What every rank must agree on."""
        facts = self.get_params() | {
            "features": call.X.shape[1],
            "feature names": getattr(call.X, "names", None),
            "targets": arrays.shape_of(call.y)[1:],
            "call": "partial_fit" if call.streaming else "fit",
            "earlier epochs": earlier and earlier.turns,
            "use of groups": call.groups is not None,
            "use of a DataFrame": isinstance(call.X, Frame),
        }
        return {name: str(value) for name, value in facts.items() if name not in _OWN_TO_RANK}

    def _seed(self, ranks: Ranks) -> int:
        return ranks.gather_from(lambda: seed_from(self.random_state))[0]

    def _checkpoint(self, job: Job, ranks: Ranks) -> Checkpoint | None:
        if self.checkpoint is None:
            return None
        parameters = {name: value for name, value in self._saved_parameters().items() if name not in _NOT_OF_A_FIT}
        defaults = {name: getattr(type(self), name, None) for name in parameters}
        fit = identity(job, parameters, defaults, ranks)

        def describe(result: Result) -> dict[str, Any]:
            return copy.copy(self)._finish(result)._describe()

        return Checkpoint(self.checkpoint, self.checkpoint_every, job, fit, ranks, describe)

    def _finish(self, result: Result) -> Self:
        self.history_: list[dict[str, Any]] = [*getattr(self, "history_", [])[-_MAX_HISTORY:], *result.history]
        self.annotations_: dict[str, Any] = getattr(self, "annotations_", {})
        self.best_epoch_ = result.best_epoch
        self._adopt(result.model)
        return self

    def _adopt(self, model: Model) -> None:
        self.model_ = model
        self.n_features_in_ = model.columns.count
        if model.columns.named and not hasattr(self, "feature_names_in_"):
            self.feature_names_in_ = np.array(model.columns.names, object)

    # Predicting.

    def _fitted(self) -> Model:
        if not hasattr(self, "model_"):
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet. Call fit or partial_fit first.")
        return self.model_

    def _forward(self, X: Any) -> tuple[Model, Forward, int, Form]:
        """The model on the device that suits `X`, its forward pass over `X`, the number of rows, and their form."""
        fitted = self._fitted()
        source = fitted.columns.source(X)
        rows = source.shape[0]
        model = fitted.to(devices.resolve_device(self.device, arrays.device_of(source), fitted.prediction_work(rows)))
        return model, functools.partial(model.predict, source), rows, Form.of(X, source)

    @staticmethod
    def _score(metric: Callable[..., float], y: Any, predictions: Any, sample_weight: Any) -> float:
        """scikit-learn's metrics cannot read arrays on a GPU."""
        y, predictions, sample_weight = map(arrays.on_host, (y, predictions, sample_weight))
        return metric(y, predictions, sample_weight=sample_weight)

    # Saving.

    def _saved_parameters(self) -> dict[str, Any]:
        parameters = {name: value for name, value in self.get_params().items() if name not in _NOT_SAVED}
        return parameters if isinstance(self.random_state, numbers.Integral) else parameters | {"random_state": None}

    def _describe(self) -> dict[str, Any]:
        """A subclass that only changes defaults or adds methods is saved as the estimator that it extends."""
        own_class: Any = next(each for each in type(self).__mro__ if "_targets" in vars(each))
        own_names = own_class._get_param_names()
        return {
            "estimator": own_class.__name__,
            "parameters": {name: value for name, value in self._saved_parameters().items() if name in own_names},
            "history": self.history_,
            "best_epoch": self.best_epoch_,
            "annotations": self.annotations_,
        }

    @staticmethod
    def _restored(model: Model, description: dict[str, Any], device: str | torch.device) -> "PBPEstimator":
        parameters = {name: value for name, value in description["parameters"].items() if name not in _NOT_SAVED}
        if isinstance(sizes := parameters["hidden_layer_sizes"], list):
            parameters["hidden_layer_sizes"] = tuple(sizes)
        estimator = storage.defined(PBPEstimator.by_name, description["estimator"])(device=device, **parameters)
        estimator.annotations_ = description["annotations"]
        return estimator._finish(Result(model, description["history"], description["best_epoch"]))

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        twin.__dict__ = dict(vars(self))
        return twin

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.input_tags.sparse = True
        return tags
