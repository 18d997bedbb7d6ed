"""Classification: a probit for two classes, a softmax for more."""

import dataclasses
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import ClassifierMixin
from sklearn.metrics import accuracy_score
from sklearn.utils import assert_all_finite, column_or_1d
from sklearn.utils.multiclass import check_classification_targets

from aebgpu.kernels.stack import PROBIT, SOFTMAX, LikelihoodKind
from aebgpu.pbp import arrays
from aebgpu.pbp.arrays import Array
from aebgpu.pbp.categorical import Categorical
from aebgpu.pbp.estimator import PBPEstimator
from aebgpu.pbp.ranks import Ranks


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class PBPClassifier(ClassifierMixin, PBPEstimator):
    """An ensemble of Bayesian neural networks, trained by probabilistic backpropagation.

    It takes the parameters of `PBPRegressor`, apart from `heteroscedastic`. Three have other defaults: logits range
    wider than a standardised target, and whitening cost more than it gave.
    """

    whiten: bool = False
    prior_var: float = 2.0
    init_scale: float = 6.0

    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """Let every member absorb new rows once. The first call must list all the `classes`."""
        return self._train(X, y, sample_weight, streaming=True, classes=classes)

    def predict_proba(self, X: Any) -> Any:
        """(rows, classes), in the order of `classes_`."""
        probs, kind = self._probs(X)
        return kind.give(probs)

    def predict(self, X: Any) -> Any:
        probs, kind = self._probs(X)
        if kind.device is None or self.classes_.dtype.kind not in "biuf":  # no tensor holds text
            return self.classes_[probs.argmax(-1).cpu().numpy()]
        return kind.give(torch.tensor(self.classes_, device=probs.device)[probs.argmax(-1)])

    def predict_distribution(self, X: Any) -> Categorical:
        posterior, blocks, kind = self._forward(X)
        return Categorical(posterior, torch.cat(list(blocks), 2), kind)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The share of the rows that are classified correctly."""
        return self._score(accuracy_score, y, self.predict(X), sample_weight)

    def _probs(self, X: Any) -> tuple[torch.Tensor, arrays.Kind]:
        posterior, blocks, kind = self._forward(X)
        return torch.cat(
            [Categorical(posterior, outputs, arrays.Kind(outputs.device)).probs for outputs in blocks]
        ), kind

    def _targets(self, y: Any) -> Array:
        if hasattr(y, "isna"):  # scikit-learn turns pandas' nullable types into floats, and trips over their gaps
            if (gaps := np.asarray(y.isna())).any():
                raise ValueError(f"y contains NaN or no label in row {gaps.nonzero()[0][0]}. Drop or label that row.")
            y = np.asarray(y)
        labels = column_or_1d(arrays.on_host(y), warn=True)
        assert_all_finite(labels, input_name="y")
        if labels.dtype.kind in "fO" and all(isinstance(label, float | np.floating) for label in labels[:100]):
            check_classification_targets(labels.astype(np.float64, copy=False))
        return labels

    def _encode(self, y: Any, fresh: bool, ranks: Ranks, **options: Any) -> tuple[Array, int, LikelihoodKind]:
        present, codes = ranks.attempt(lambda: _unique(y))
        all_present = _unique(np.concatenate(ranks.gather(present)))[0]
        classes = options.get("classes")
        listed = ranks.attempt(lambda: None if classes is None else _unique(arrays.on_host(classes))[0])
        ranks.require_equal({"classes": None if listed is None else listed.tolist()})
        if fresh and listed is None and "classes" in options:
            raise ValueError(
                "classes must be passed on the first call to partial_fit: list every label that will come."
            )
        if fresh:
            self.classes_ = all_present if listed is None else listed
        elif listed is not None and listed.tolist() != self.classes_.tolist():
            raise ValueError(
                f"classes is {listed.tolist()}, not the same as on the first call: {self.classes_.tolist()}."
            )
        places = {label: place for place, label in enumerate(self.classes_.tolist())}
        if unseen := [label for label in all_present.tolist() if label not in places]:
            raise ValueError(
                f"y has the labels {unseen[:10]}, which are not among the model's classes {list(places)[:10]}. "
                "List every class in the first call to partial_fit, or start again with fit."
            )
        if len(places) < 2:
            raise ValueError(f"y has only one class, {list(places)}. A classifier needs rows of at least two.")
        encoded = np.array([places[label] for label in present.tolist()], np.float32)[codes]
        return (encoded, 1, PROBIT) if len(places) == 2 else (encoded, len(places), SOFTMAX)

    def _describe(self) -> dict[str, Any]:
        classes = self.classes_
        # JSON has no bytes or dates, so an array of anything but objects goes as its own bytes.
        labels = classes if classes.dtype == object else classes.tobytes().hex()
        return super()._describe() | {"classes": labels, "classes_dtype": classes.dtype.str}

    def _restore(self, posterior: Any, description: dict[str, Any]) -> None:
        super()._restore(posterior, description)
        labels, dtype = description["classes"], np.dtype(description["classes_dtype"])
        self.classes_ = (
            np.array(labels, object) if dtype.kind == "O" else np.frombuffer(bytes.fromhex(labels), dtype).copy()
        )
        if len(self.classes_) != max(posterior.shape.sizes[-1], 2):
            raise ValueError("the classes do not match the outputs")


def _unique(labels: Any) -> tuple[np.ndarray, np.ndarray]:
    try:
        return np.unique(labels, return_inverse=True)
    except TypeError as error:
        raise ValueError(
            f"Unknown label type: the labels cannot be sorted ({error}). Fill in gaps; use one type."
        ) from None
