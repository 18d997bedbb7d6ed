"""Regression, with one or several targets."""

import dataclasses
import math
from typing import Any, Self

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.metrics import r2_score

from aebgpu.pbp.checks import flag
from aebgpu.pbp.estimators.base import Call, PBPEstimator, Targets
from aebgpu.pbp.inputs import arrays
from aebgpu.pbp.inputs.arrays import CPU
from aebgpu.pbp.likelihoods.base import Likelihood, collect
from aebgpu.pbp.likelihoods.gaussian import TARGETS, Regression
from aebgpu.pbp.likelihoods.mixture import check_support, checked_finite
from aebgpu.pbp.likelihoods.placeholders import find_placeholders
from aebgpu.pbp.modes import ordinary_tensors
from aebgpu.pbp.training.continuing import cannot_go_on
from aebgpu.pbp.training.ranks import Ranks

_PAPER: dict[str, Any] = {
    "hidden_layer_sizes": (50,),
    "n_epochs": 40,
    "n_estimators": 1,
    "batch_size": 1,
    "retention": 1.0,
    "average": False,
    "ramps": False,
    "whiten": False,
    "relevance": False,
    "head": False,
    "validation_fraction": 0.0,
    "heteroscedastic": False,
    "target": "real",
    "refine_prior": True,
    "prior_var": 1.2,
    "init_scale": 1.0,
    "input_scale": 1.0,
}


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class PBPRegressor(RegressorMixin, PBPEstimator):
    """An ensemble of Bayesian neural networks for regression, trained by probabilistic backpropagation.

    It takes a table as it is, and has no learning rate. Each member averages networks that see the inputs in
    different ways, and a Gaussian-process head that knows where there are no rows.

    Parameters
    ----------
    hidden_layer_sizes : tuple of int or "auto", default="auto"
        The widths of the ReLU layers of each member's one network. With "auto", a member has three networks.
    n_epochs : int or "auto", default="auto"
        Passes through the rows. The best one on held-out rows is kept. "auto" stops when they no longer gain.
    n_estimators : int or "auto", default="auto"
        The number of members. "auto" is 4, or 8 for few rows or given `hidden_layer_sizes`.
    target : {"auto", "real", "positive", "count", "share"}, default="auto"
        The values that `y` can take. "auto" keeps predictions at or above zero, or within [0, 1], if `y` is.
    heteroscedastic : bool, default=True
        Let the noise depend on the inputs.
    batch_size : int or "auto", default="auto"
        1 for the exact sweep, or the most rows in batches that grow as the posterior tightens. "auto" is 4096 on a GPU.
        A CPU takes the sweep or batches, whichever should be quicker.
    retention : float, default=0.1
        The share of the learnt precision that is kept from one epoch to the next. 1 forgets nothing, in a stream too.
    average : bool, default=True
        Predict with the average of about the last quarter of the epochs.
    ramps : bool, default=True
        Scale each number by its bulk, and add its rank and piecewise-linear inputs. Otherwise only standardise it.
    whiten : bool, default=True
        Decorrelate the numeric inputs.
    same_units : bool, default=False
        Give all the columns one scale, as suits pixels, without ramps or whitening.
    relevance : bool, default=True
        Learn the prior variance of each column's weights between epochs.
    head : bool, default=True
        Add the Gaussian-process head.
    validation_fraction : float, default=0.125
        The share of the rows that each member leaves out, to stop, weigh and calibrate. 0 does none of these.
    refine_prior : bool, default=False
        Learn one prior precision for all weights by expectation propagation, in place of `relevance`.
    prior_var : float, default=0.5
        The weights' prior variance.
    init_scale : float or "auto", default="auto"
        A layer with n inputs starts with means of standard deviation init_scale / √n. "auto" suits any depth.
    input_scale : float, default=0.5
        The standard deviation of a scaled input.
    warm_start : bool, default=False
        Let `fit` go on from the fitted model.
    checkpoint : path, optional
        A file that `fit` writes every `checkpoint_every` epochs, and resumes from.
    checkpoint_every : int, default=1
    distributed : bool, default=False
        Train one model on the rows of every rank of `torch.distributed`.
    device : str or torch.device, default="auto"
        "auto", "cpu", "cuda" or "cuda:N".
    random_state : int, RandomState or None, default=None
        Seeds the first weights, the folds and the row order, alike on every device.
    verbose : bool, default=False
        Show a progress bar.

    Attributes
    ----------
    feature_importances_ : ndarray of shape (columns,)
        How much each column moves the prediction. They sum to one.
    column_kinds_ : dict
        For each column's name, what it was taken for, or why it was left out.
    n_features_in_ : int
    feature_names_in_ : ndarray of shape (columns,)
        Only if `X` had names.
    history_ : list of dict
        For each epoch: `epoch`, `steps`, `noise_std`, `validation_loss` and `skipped_updates`.
    best_epoch_ : int
        The epoch with the lowest held-out loss.
    annotations_ : dict
        JSON data of your own, which `save` keeps.
    device_ : torch.device

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from aebgpu import PBPRegressor
    >>> X, y = load_diabetes(return_X_y=True)
    >>> model = PBPRegressor(random_state=0).fit(X[:350], y[:350])
    >>> mean, std = model.predict(X[350:], return_std=True)
    >>> model.score(X[350:], y[350:]) > 0.5
    True
    """

    target: str = "auto"
    heteroscedastic: bool = True

    @classmethod
    def paper(cls, **overrides: Any) -> Self:
        """The algorithm of Hernández-Lobato and Adams (2015): one network, row by row, with a learnt prior."""
        return cls(**(_PAPER | overrides))

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Learn new rows in one pass. The arguments are as for `fit`."""
        return self._train(Call(X, y, sample_weight, streaming=True))

    @ordinary_tensors()
    def predict(self, X: Any, return_std: bool = False) -> Any:
        """The predictive means, shaped like `y`, and if asked the standard deviations, which include the noise."""
        model, forward, rows, form = self._forward(X)
        likelihood = model.likelihood
        assert isinstance(likelihood, Regression)
        summarise = likelihood.mean_and_std if return_std else lambda outputs: [likelihood.mean(outputs)]
        results = collect(forward, rows, summarise, form.device or CPU)
        given = tuple(form.give(each.squeeze(-1) if likelihood.flat else each) for each in results)
        return given if return_std else given[0]

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The coefficient of determination, R²."""
        return self._score(r2_score, y, self.predict(X), sample_weight)

    def _targets(self, call: Call, earlier: Likelihood | None, ranks: Ranks) -> Targets:
        assert earlier is None or isinstance(earlier, Regression)
        return ranks.attempt(lambda: self._own_targets(call, earlier))

    def _own_targets(self, call: Call, earlier: Regression | None) -> Targets:
        if self.target not in TARGETS:
            raise ValueError(f"target must be one of {TARGETS}, not {self.target!r}.")
        given = np.asarray(arrays.on_host(arrays.as_array(call.y, "y", (1, 2))))
        y = given.reshape(len(given), -1)
        heteroscedastic = flag("heteroscedastic", self.heteroscedastic)
        likelihood = earlier or Regression.start(heteroscedastic, self.target, given.ndim == 1, y.shape[1])
        for what, before, now in (
            ("number of targets", likelihood.located, y.shape[1]),
            ("heteroscedastic", likelihood.heteroscedastic, heteroscedastic),
            ("target", likelihood.target, likelihood.target if self.target == "auto" else self.target),
        ):
            if before != now:
                raise cannot_go_on(what, before, now)

        values = checked_finite(arrays.take(y, slice(None)))
        if call.sample_weight is not None:  # a row without weight is absent, so another stands in for it
            weight = arrays.take(call.sample_weight, slice(None))
            values = values.where(weight[:, None] > 0, values[weight.argmax()])
        target = likelihood.target
        if target in ("positive", "count", "share"):
            check_support(values, 0, 1 if target == "share" else math.inf, target == "count")
        is_placeholder = np.zeros(len(y), bool)
        for column, known in zip(values.numpy().T, _known_ranges(likelihood, call.streaming), strict=True):
            is_placeholder |= find_placeholders(column, target != "auto", known)
        return Targets(y, likelihood, ~is_placeholder if is_placeholder.any() else None)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags


def _known_ranges(likelihood: Regression, streaming: bool) -> list[tuple[float, float] | None]:
    seen = likelihood.seen
    ranges = zip(seen.low.tolist(), seen.high.tolist(), strict=True)
    return [(low, high) if streaming and -math.inf < low < high else None for low, high in ranges]
