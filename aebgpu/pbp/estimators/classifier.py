"""Classification, with two classes or more."""

import dataclasses
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import ClassifierMixin
from sklearn.metrics import accuracy_score
from sklearn.utils import assert_all_finite, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from torch import Tensor

from aebgpu.pbp.estimators.base import Call, PBPEstimator, Targets
from aebgpu.pbp.inputs import arrays
from aebgpu.pbp.inputs.arrays import CPU, Form
from aebgpu.pbp.inputs.kinds import is_gap
from aebgpu.pbp.likelihoods.base import Likelihood, collect
from aebgpu.pbp.likelihoods.categorical import Classes
from aebgpu.pbp.model import Model
from aebgpu.pbp.modes import ordinary_tensors
from aebgpu.pbp.networks.ensemble import Outputs
from aebgpu.pbp.training.ranks import Ranks


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class PBPClassifier(ClassifierMixin, PBPEstimator):
    """An ensemble of Bayesian neural networks for classes, trained by probabilistic backpropagation.

    Two classes use a probit, and more use a softmax. Labels may be of any one sortable type.

    Parameters
    ----------
    prior_var : float, default=2.0
        It is larger than the regressor's, since logits range wider than a standardised target.
    **others
        As for `PBPRegressor`, which also has `target` and `heteroscedastic`.

    Attributes
    ----------
    classes_ : ndarray of shape (classes,)
        The labels, sorted.
    feature_importances_, column_kinds_, n_features_in_, feature_names_in_, history_, best_epoch_, annotations_, device_
        As for `PBPRegressor`.

    Examples
    --------
    >>> from sklearn.datasets import load_wine
    >>> from aebgpu import PBPClassifier
    >>> X, y = load_wine(return_X_y=True)
    >>> model = PBPClassifier(random_state=0).fit(X[::2], y[::2])
    >>> model.predict_proba(X[1::2]).shape
    (89, 3)
    >>> model.score(X[1::2], y[1::2]) > 0.9
    True
    """

    prior_var: float = 2.0

    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """Learn new rows in one pass. The first call must list all the `classes`. The rest is as for `fit`."""
        return self._train(Call(X, y, sample_weight, streaming=True, classes=classes))

    def predict_proba(self, X: Any) -> Any:
        """(rows, classes), in the order of `classes_`."""
        probs, form = self._probs(X, best_only=False)
        return form.give(probs)

    def predict(self, X: Any) -> Any:
        """(rows,): the most probable label."""
        best, form = self._probs(X, best_only=True)
        if form.device is None or self.classes_.dtype.kind not in "biuf":  # no tensor holds text
            return self.classes_[best.cpu().numpy()]
        return form.give(torch.tensor(self.classes_, device=best.device)[best])

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The share of the rows that are classified correctly."""
        return self._score(accuracy_score, y, self.predict(X), sample_weight)

    @ordinary_tensors()
    def _probs(self, X: Any, best_only: bool) -> tuple[Tensor, Form]:
        model, forward, rows, form = self._forward(X)
        likelihood = model.likelihood
        assert isinstance(likelihood, Classes)

        def summarise(outputs: Outputs) -> list[Tensor]:
            probs = likelihood.probs(outputs)
            return [probs.argmax(-1) if best_only else probs]

        return collect(forward, rows, summarise, form.device or CPU)[0], form

    def _targets(self, call: Call, earlier: Likelihood | None, ranks: Ranks) -> Targets:
        assert earlier is None or isinstance(earlier, Classes)
        present, codes = ranks.attempt(lambda: _unique(_labels(call.y)))
        all_present = _unique(np.concatenate(ranks.gather(present)))[0]
        listed = ranks.attempt(lambda: None if call.classes is None else _unique(arrays.on_host(call.classes))[0])
        ranks.require_equal({"classes": None if listed is None else listed.tolist()})
        if call.streaming and earlier is None and listed is None:
            raise ValueError(
                "classes must be passed on the first call to partial_fit: list every label that will come."
            )
        likelihood = earlier or Classes(all_present if listed is None else listed)
        labels = likelihood.labels.tolist()
        if listed is not None and listed.tolist() != labels:
            raise ValueError(f"classes is {listed.tolist()}, not the same as on the first call: {labels}.")

        places = {label: place for place, label in enumerate(labels)}
        if unseen := [label for label in all_present.tolist() if label not in places]:
            raise ValueError(
                f"y has the labels {unseen[:10]}, which are not among the model's classes {labels[:10]}. "
                "List every class in the first call to partial_fit, or start again with fit."
            )
        if len(labels) < 2:
            raise ValueError(f"y has only one class, {labels}. A classifier needs rows of at least two.")
        own_places = np.array([places[label] for label in present.tolist()], np.float32)
        return Targets(own_places[codes, None], likelihood)

    def _adopt(self, model: Model) -> None:
        super()._adopt(model)
        assert isinstance(model.likelihood, Classes)
        self.classes_ = model.likelihood.labels


def _labels(y: Any) -> np.ndarray:
    values = np.asarray(y)  # scikit-learn turns pandas' nullable types into floats, and trips over their gaps
    if values.dtype.kind == "T":  # NumPy's strings of any length, whose bytes are not the text
        values = values.astype(object)
    labels = column_or_1d(values, warn=True)
    if labels.dtype.kind in "OmM":
        is_missing = np.fromiter((not isinstance(label, str) and is_gap(label) for label in labels), bool)
    else:
        is_missing = labels != labels
    if is_missing.any():
        raise ValueError(f"y contains NaN or no label in row {is_missing.argmax()}. Drop or label that row.")
    assert_all_finite(labels, input_name="y")
    if labels.dtype.kind in "fO" and all(isinstance(label, float | np.floating) for label in labels[:100]):
        check_classification_targets(labels.astype(np.float64, copy=False))
    return labels


def _unique(labels: Any) -> tuple[np.ndarray, np.ndarray]:
    try:
        return np.unique(labels, return_inverse=True)
    except TypeError as error:
        raise ValueError(
            f"Unknown label type: the labels cannot be sorted ({error}). Fill in gaps; use one type."
        ) from None
