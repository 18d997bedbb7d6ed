"""Regression, with one or several targets."""

import dataclasses
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import RegressorMixin
from sklearn.metrics import r2_score

from aebgpu.kernels.stack import GAUSSIAN, HETEROSCEDASTIC, LikelihoodKind
from aebgpu.pbp import arrays
from aebgpu.pbp.arrays import Array
from aebgpu.pbp.estimator import PBPEstimator
from aebgpu.pbp.mixture import Mixture
from aebgpu.pbp.ranks import Ranks
from aebgpu.pbp.settings import flag

_PAPER: dict[str, Any] = {
    "n_estimators": 1,
    "batch_size": 1,
    "retention": 1.0,
    "average": False,
    "whiten": False,
    "validation_fraction": 0.0,
    "heteroscedastic": False,
    "refine_prior": True,
    "prior_var": 1.2,
    "init_scale": 1.0,
    "input_scale": 1.0,
}


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class PBPRegressor(RegressorMixin, PBPEstimator):
    """An ensemble of Bayesian neural networks, trained by probabilistic backpropagation.

    Parameters
    ----------
    hidden_layer_sizes : the widths of the ReLU layers.
    n_epochs : passes through the rows. The best one on held-out rows is kept.
    n_estimators : the number of members.
    batch_size : 1 for the exact sweep, a number of rows, or "auto" for batches that grow as the posterior tightens.
    retention : the share of the learnt precision that is kept from one epoch to the next; 1 forgets nothing.
    average : predict with the average of about the last quarter of the epochs.
    whiten : decorrelate the standardised inputs.
    same_units : give all the features one scale, as suits pixels, instead of each its own.
    heteroscedastic : let the noise depend on the inputs.
    validation_fraction : the share of the rows that each member leaves out, to stop and to calibrate; 0 does neither.
    refine_prior : learn the weights' prior precision by expectation propagation after each epoch.
    prior_var, init_scale, input_scale : the weights' prior variance, and factors on their first means and the inputs.
    warm_start : let `fit` go on from the fitted model.
    checkpoint, checkpoint_every : a file that `fit` writes every so many epochs, and resumes from.
    distributed : train one model on the rows of every rank of `torch.distributed`.
    device : "auto", "cpu", "cuda" or "cuda:N".
    random_state : seeds the first weights, the folds and the row order, alike on every device.
    verbose : show a progress bar.
    """

    heteroscedastic: bool = True

    @classmethod
    def paper(cls, **overrides: Any) -> Self:
        """The algorithm of Hernández-Lobato and Adams (2015): one network, row by row, with a learnt prior."""
        return cls(**(_PAPER | overrides))

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Let every member absorb new rows once. Nothing is forgotten, averaged or left out."""
        return self._train(X, y, sample_weight, streaming=True)

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """The predictive means and, if asked, the standard deviations, which include the noise."""
        posterior, blocks, kind = self._forward(X)
        parts = (Mixture(posterior, outputs, arrays.Kind(outputs.device), self._flat) for outputs in blocks)
        columns = zip(*((part.mean, part.std) if return_std else (part.mean,) for part in parts), strict=True)
        results = tuple(kind.give(torch.cat(column)) for column in columns)
        return results if return_std else results[0]

    def predict_distribution(self, X: Any) -> Mixture:
        posterior, blocks, kind = self._forward(X)
        return Mixture(posterior, torch.cat(list(blocks), 2), kind, self._flat)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The coefficient of determination, R²."""
        return self._score(r2_score, y, self.predict(X), sample_weight)

    def _targets(self, y: Any) -> Array:
        flag("heteroscedastic", self.heteroscedastic)
        return arrays.as_array(y, "y", (1, 2))

    def _encode(self, y: Array, fresh: bool, ranks: Ranks, **options: Any) -> tuple[Array, int, LikelihoodKind]:
        if fresh:
            self._flat = y.ndim == 1
        targets = int(np.prod(y.shape[1:]))
        return (y, 2 * targets, HETEROSCEDASTIC) if self.heteroscedastic else (y, targets, GAUSSIAN)

    def _is_flat(self) -> bool:
        return self._flat

    def _describe(self) -> dict[str, Any]:
        return super()._describe() | {"flat": self._flat}

    def _restore(self, posterior: Any, description: dict[str, Any]) -> None:
        super()._restore(posterior, description)
        self._flat = description["flat"]

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags
