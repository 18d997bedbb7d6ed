"""What the regressor and the classifier share: fitting, the forward pass and saving."""

import copy
import dataclasses
import functools
import numbers
import os
from collections.abc import Callable, Iterator
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError
from sklearn.utils import check_random_state
from sklearn.utils.validation import validate_data
from torch import Tensor

from aebgpu.kernels.stack import LikelihoodKind, Shape
from aebgpu.ops import backend
from aebgpu.ops.pbp.predict import predict_all
from aebgpu.pbp import arrays, fitting, storage
from aebgpu.pbp.arrays import Array, Table
from aebgpu.pbp.checkpoint import Checkpoint
from aebgpu.pbp.data import Data
from aebgpu.pbp.functions import Functions
from aebgpu.pbp.modes import ordinary_tensors
from aebgpu.pbp.posterior import Posterior
from aebgpu.pbp.ranks import Ranks
from aebgpu.pbp.scaling import Statistics
from aebgpu.pbp.settings import Settings, flag, whole
from aebgpu.pbp.training import Job, Result

_NOT_SAVED = ("device", "distributed", "checkpoint")  # they describe a machine, not a model
_OWN_TO_RANK = ("device", "random_state", "verbose")
_MAX_HISTORY = 1000  # earlier entries kept by a call that goes on, so that a long stream does not grow


@dataclasses.dataclass(eq=False, repr=False)
class PBPEstimator(BaseEstimator):
    hidden_layer_sizes: Any = (50,)
    _: dataclasses.KW_ONLY
    n_epochs: int = 40
    n_estimators: int = 8
    batch_size: int | str = "auto"
    retention: float = 0.15
    average: bool = True
    whiten: bool = True
    same_units: bool = False
    validation_fraction: float = 0.125
    refine_prior: bool = False
    prior_var: float = 0.5
    init_scale: float = 3.0
    input_scale: float = 0.5
    warm_start: bool = False
    checkpoint: storage.FilePath | None = None
    checkpoint_every: int = 1
    distributed: bool = False
    device: str | torch.device = "auto"
    random_state: Any = None
    verbose: bool = False

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train for `n_epochs`. Only the ratios of the weights matter. If this fails, the model stays as it was."""
        return self._train(X, y, sample_weight, streaming=False)

    @ordinary_tensors()
    def sample_functions(self, n_samples: int = 1, random_state: Any = None) -> Functions:
        """Draw whole networks, as Thompson sampling needs: `f(X)` is joint across the rows of `X`."""
        posterior = self._fitted().to(backend.resolve_device(self.device))
        return Functions(posterior, n_samples, random_state, self._is_flat(), copy.copy(self)._features)

    @ordinary_tensors()
    def to_module(self) -> torch.nn.Module:
        """A copy built from `aebgpu.nn` layers, which takes raw rows and is differentiable in them."""
        from aebgpu.pbp.module import Ensemble

        return Ensemble(self._fitted())

    def save(self, path: storage.FilePath) -> None:
        """Write one safetensors file for `aebgpu.load`. If this fails, a file already at `path` stays as it was."""
        storage.write(path, storage.Contents(self._fitted(), self._describe(), {}))

    @property
    def device_(self) -> torch.device:
        """Where the fitted weights are."""
        return self._fitted().mean.device

    # What each estimator supplies.

    def _targets(self, y: Any) -> Array:
        """`y` as an array, checked as far as this rank alone can."""
        raise NotImplementedError

    def _encode(self, y: Array, fresh: bool, ranks: Ranks, **options: Any) -> tuple[Array, int, LikelihoodKind]:
        """The targets as numbers, the number of outputs and the likelihood."""
        raise NotImplementedError

    def _is_flat(self) -> bool:
        return False

    # Fitting.

    @ordinary_tensors()
    @fitting.memory_advice()
    def _train(self, X: Any, y: Any, sample_weight: Any, streaming: bool, **options: Any) -> Self:
        draft, ranks = copy.copy(self), Ranks(flag("distributed", self.distributed))
        job = draft._prepare(X, y, sample_weight, streaming, ranks, **options)

        def describe(result: Result) -> dict[str, Any]:
            return copy.copy(draft)._finish(result)._describe()

        checkpoint = None
        if self.checkpoint is not None and not streaming:
            any_seed = not isinstance(self.random_state, numbers.Integral)
            checkpoint = Checkpoint(self.checkpoint, self.checkpoint_every, job, any_seed, ranks, describe)
        (result,) = fitting.run([job], ranks, self.verbose and not streaming, checkpoint)
        self.__dict__ = draft._finish(result).__dict__
        return self

    def _prepare(self, X: Any, y: Any, sample_weight: Any, streaming: bool, ranks: Ranks, **options: Any) -> Job:
        """Check everything, set the attributes that describe the data, and say where training starts."""
        fresh = not (hasattr(self, "posterior_") and (streaming or self.warm_start))
        settings, x, y = ranks.attempt(lambda: self._check(X, y, fresh))
        if ranks.distributed:
            names = list(getattr(self, "feature_names_in_", []))
            facts = {**self.get_params(), "features": x.shape[1], "feature names": names, "targets": y.shape[1:]}
            facts |= {"call": "partial_fit" if streaming else "fit", "earlier epochs": fresh or self.posterior_.turns}
            ranks.require_equal({name: str(facts[name]) for name in facts if name not in _OWN_TO_RANK})
        y, outputs, likelihood = self._encode(y, fresh, ranks, **options)
        shape = Shape((x.shape[1], *settings.hidden_layer_sizes, outputs), likelihood)
        settings.check_size(shape)
        if not fresh:
            self.posterior_.check_continuation(shape, settings)

        def survey() -> tuple[Data, torch.device, Statistics]:
            data, device = Data(x, y, sample_weight), self._device_for(x)
            return data, device, Statistics.of(data, device)

        data, device, own = ranks.attempt(survey)
        seen = functools.reduce(Statistics.merge, ranks.gather(own))
        if fresh:
            seed = ranks.gather(int(check_random_state(self.random_state).randint(2**31)))[0]
            posterior = Posterior.start(shape, settings, seed, seen).to(device)
            self.history_: list[dict[str, Any]] = []
            self.annotations_: dict[str, Any] = {}
        else:
            posterior = self.posterior_.to(device).continued(seen, settings, streaming)
        return Job(posterior, data, settings.for_one_pass() if streaming else settings, streaming)

    def _check(self, X: Any, y: Any, fresh: bool) -> tuple[Settings, Table, Array]:
        settings = Settings.of(self)
        flag("warm_start", self.warm_start)
        whole("checkpoint_every", self.checkpoint_every)
        check_random_state(self.random_state)
        if not isinstance(self.checkpoint, str | os.PathLike | None):
            raise ValueError(f"checkpoint must be the path of a file, or None, not {self.checkpoint!r}.")
        if self.distributed and settings.batch_size == 1:
            raise ValueError("The exact sweep, batch_size=1, cannot be distributed. Use batch_size='auto'.")
        if y is None:
            raise ValueError(f"{type(self).__name__} requires y to be passed, but the target y is None.")
        return settings, self._features(X, reset=fresh), self._targets(y)

    def _finish(self, result: Result) -> Self:
        self.posterior_: Posterior = result.posterior
        self.best_epoch_ = result.best_epoch
        self.history_ = [*self.history_[-_MAX_HISTORY:], *result.history]
        return self

    # Predicting.

    def _fitted(self) -> Posterior:
        if not hasattr(self, "posterior_"):
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet. Call fit or partial_fit first.")
        return self.posterior_

    def _features(self, X: Any, reset: bool = False) -> Table:
        x = arrays.as_table(X)
        plain = x is X and not reset and not hasattr(self, "feature_names_in_") and x.shape[1] == self.n_features_in_
        if not plain:  # scikit-learn's check alone takes longer than predicting one row
            validate_data(self, X, skip_check_array=True, reset=reset)
        return x

    def _device_for(self, x: Table) -> torch.device:
        if self.device == "auto" and isinstance(x, Tensor) and x.is_cuda and not backend.missing_library("cuda"):
            return x.device
        return backend.resolve_device(self.device)

    def _forward(self, X: Any) -> tuple[Posterior, Iterator[Tensor], arrays.Kind]:
        """The posterior on the device, and the outputs' moments (2, members, rows, outputs) a block at a time."""
        fitted, x = self._fitted(), self._features(X)
        device = self._device_for(x)
        posterior, (members, _) = fitted.to(device), fitted.mean.shape

        @ordinary_tensors()
        def outputs(rows: slice) -> Tensor:
            return predict_all(posterior.stack, posterior.scaling.read_inputs(x, rows, device))

        # Torch's idle threads spin for a while after each operation, so the kernel's threads need long turns.
        size = max(x.shape[1] // 8, members * posterior.shape.sizes[-1] // 2, 1)
        return posterior, map(outputs, arrays.blocks(len(x), size, device)), arrays.Kind.of(X, x)

    @staticmethod
    def _score(metric: Callable[..., float], y: Any, predictions: Any, sample_weight: Any) -> float:
        """scikit-learn's metrics cannot read arrays on a GPU."""
        y, predictions, sample_weight = map(arrays.on_host, (y, predictions, sample_weight))
        return metric(y, predictions, sample_weight=sample_weight)

    # Saving.

    def _describe(self) -> dict[str, Any]:
        parameters = {name: value for name, value in self.get_params().items() if name not in _NOT_SAVED}
        if not isinstance(self.random_state, numbers.Integral):
            parameters["random_state"] = None
        return {
            "parameters": parameters,
            "feature_names": getattr(self, "feature_names_in_", None),
            **{name: getattr(self, f"{name}_") for name in ("history", "best_epoch", "annotations")},
        }

    def _restore(self, posterior: Posterior, description: dict[str, Any]) -> None:
        parameters = description["parameters"]
        if isinstance(sizes := parameters["hidden_layer_sizes"], list):
            parameters = parameters | {"hidden_layer_sizes": tuple(sizes)}
        self.set_params(**{name: value for name, value in parameters.items() if name not in _NOT_SAVED})
        self.posterior_, self.n_features_in_ = posterior, posterior.shape.sizes[0]
        if description["feature_names"] is not None:
            self.feature_names_in_ = np.array(description["feature_names"], object)
        for name in ("history", "best_epoch", "annotations"):
            setattr(self, f"{name}_", description[name])

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        twin.__dict__ = dict(vars(self))
        return twin

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds CPU tensors, so that it opens on any machine."""
        state = dict(super().__getstate__())
        if "posterior_" in state:
            state["posterior_"] = state["posterior_"].to(torch.device("cpu"))
        return state
