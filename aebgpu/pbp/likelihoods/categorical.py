"""Classes: a probit for two, and a softmax for more."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
import torch
from scipy import optimize
from torch import Tensor

from aebgpu.kernels.caching import cached_property
from aebgpu.kernels.stack import PROBIT, SOFTMAX, LikelihoodKind
from aebgpu.ops.categorical import DRAWS, class_log_probs, entropy, epistemic_entropy
from aebgpu.pbp.inputs import arrays
from aebgpu.pbp.inputs.arrays import CPU, Form
from aebgpu.pbp.likelihoods.base import Forward, HeldOut, Likelihood, collect, pooled
from aebgpu.pbp.modes import ordinary_tensors
from aebgpu.pbp.networks.ensemble import Outputs

_PROBIT_MARGIN = 1.5
_SOFTMAX_MARGIN = 3.0  # beyond the log of the number of classes
_MOST_SUMMARIES = 8
_SHARPNESS_RANGE = 0.05, 20.0


@dataclass(frozen=True, eq=False)
class Classes(Likelihood):
    """Its `y` is the place of each row's label among `labels`."""

    labels: np.ndarray
    sharpness: float = 1.0
    """Calibration: the factor on the logits."""

    name: ClassVar[str] = "classes"

    @property
    def kind(self) -> LikelihoodKind:
        return PROBIT if len(self.labels) == 2 else SOFTMAX

    @property
    def outputs(self) -> int:
        return 1 if len(self.labels) == 2 else len(self.labels)

    def as_outputs(self, targets: Tensor) -> Tensor:
        low, high = self.span
        return low + (high - low) * (targets if self.outputs == 1 else self._one_hot(targets))

    @property
    def span(self) -> tuple[float, float]:
        if self.outputs == 1:
            return -_PROBIT_MARGIN, _PROBIT_MARGIN
        margin = _SOFTMAX_MARGIN + math.log(self.outputs)
        return -margin / self.outputs, margin - margin / self.outputs

    def summaries(self, y: np.ndarray) -> np.ndarray:
        """Whether a row is of each class but the first. Many classes share a few indicators."""
        count = min(len(self.labels), _MOST_SUMMARIES + 1)
        return y % count == np.arange(1, count)

    def loss(self, outputs: Outputs, targets: Tensor, shares: Tensor) -> Tensor:
        """The log-loss at the best temperature. One imagined row with a random label keeps that finite."""
        logits = class_log_probs(outputs.mean, outputs.var, 1.0)
        shares = shares.to(logits.dtype)
        imagined = shares.square().sum(1, keepdim=True)
        wanted = logits.gather(-1, targets.long())[..., 0].lerp(logits.mean(-1), imagined / (1 + imagined))
        sharpness = torch.ones_like(imagined)
        with torch.no_grad():
            for _ in range(2):
                slope, curvature = _by_sharpness(logits, wanted, sharpness[..., None])
                step = (shares * slope).sum(1, keepdim=True) / (shares * curvature + 1e-12).sum(1, keepdim=True)
                sharpness = (sharpness + step).clamp(sharpness / 1.7, sharpness * 1.7)
        return (shares * ((sharpness[..., None] * logits).logsumexp(-1) - sharpness * wanted)).sum(1).double()

    def unit(self, var: Tensor) -> float:
        """Only the logits' ratio to their standard deviation is learnt, so their own size differs from view to view."""
        return (1 + var.mean(-1)).rsqrt().median().item()

    def residuals(self, mean: Tensor, var: Tensor, targets: Tensor) -> Tensor:
        return self._one_hot(targets) - class_log_probs(mean, var, self.sharpness).exp()

    def calibrated(self, held_out: HeldOut) -> Self:
        own = held_out.own

        def loss(log_sharpness: float) -> float:
            log_probs = class_log_probs(own.mean[0], own.var[0] + own.doubt, math.exp(log_sharpness)).double()
            of_truth = log_probs.gather(-1, held_out.targets.long())[:, 0]
            return -(held_out.weight @ of_truth + log_probs.mean()).item() + log_sharpness**2

        best = optimize.minimize_scalar(loss, bounds=np.log(_SHARPNESS_RANGE), options={"xatol": 0.02})
        return dataclasses.replace(self, sharpness=math.exp(best.x))

    def uncalibrated(self) -> Self:
        return dataclasses.replace(self, sharpness=1.0)

    def adapted(self, outputs: Outputs, targets: Tensor, rates: Tensor) -> Self:
        logits = self.probs(outputs).clamp(min=1e-12).log()
        slope, _ = _by_sharpness(logits, logits.gather(-1, targets.long())[:, 0], 1.0)
        step = (rates.double() @ slope.clamp(-3, 3)).item()
        return dataclasses.replace(self, sharpness=float(np.clip(self.sharpness * math.exp(step), *_SHARPNESS_RANGE)))

    def probs(self, outputs: Outputs, dtype: torch.dtype = torch.float64) -> Tensor:
        """(rows, classes)"""
        var = (outputs.var + outputs.doubt).to(dtype)
        return class_log_probs(outputs.mean.to(dtype), var, self.sharpness).exp().mean(0)

    def distribution(self, forward: Forward, rows: int, form: Form) -> "Categorical":
        def summarise(outputs: Outputs) -> tuple[Tensor, ...]:
            return self.probs(outputs), *self.moments(outputs)

        probs, logit_mean, logit_var = collect(forward, rows, summarise, form.device or CPU)
        return Categorical(probs, logit_mean, logit_var, form)

    def draws(self, outputs: Outputs, own: Tensor, doubt: Tensor) -> Tensor:
        return class_log_probs((outputs.mean.mean(0) + own + doubt).double(), None, self.sharpness).exp()

    def moments(self, outputs: Outputs) -> tuple[Tensor, Tensor]:
        mean, var = pooled(outputs, self.located)
        return self.sharpness * mean, self.sharpness**2 * (var + outputs.doubt)

    def exported(self, outputs: Outputs, level: float) -> dict[str, Tensor]:
        return {"probabilities": self.probs(outputs, torch.float32)}

    def exported_facts(self, level: float) -> dict[str, Any]:
        is_time = self.labels.dtype.kind in "mM"  # whose list may hold mere counts of nanoseconds
        return {"labels": (self.labels.astype(str) if is_time else self.labels).tolist()}

    def state(self) -> dict[str, Any]:
        """JSON has no bytes or dates, so an array of anything but objects goes as its own bytes."""
        labels = self.labels.tolist() if self.labels.dtype == object else self.labels.tobytes().hex()
        return {"labels": labels, "dtype": self.labels.dtype.str, "sharpness": self.sharpness}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        dtype = np.dtype(state["dtype"])
        if dtype.kind == "O":
            return cls(np.array(state["labels"], object), state["sharpness"])
        return cls(np.frombuffer(bytes.fromhex(state["labels"]), dtype).copy(), state["sharpness"])

    def _one_hot(self, targets: Tensor) -> Tensor:
        return (targets == torch.arange(len(self.labels), device=targets.device)).to(targets.dtype)


def _by_sharpness(logits: Tensor, wanted: Tensor, sharpness: Tensor | float) -> tuple[Tensor, Tensor]:
    """The slope and the curvature of s × `wanted` − log Σ exp(s × logits), by s."""
    probs = (sharpness * logits).softmax(-1)
    expected = (probs * logits).sum(-1)
    return wanted - expected, (probs * logits.square()).sum(-1) - expected.square()


class Categorical:
    """The class probabilities of each row, and its uncertainty, split into the model's and the data's.

    `PBPClassifier.predict_distribution` returns it. Its arrays are of the kind that was passed to that.

    Attributes
    ----------
    probs : array of shape (rows, classes)
        In the order of `classes_`.
    entropy : array of shape (rows,)
        Of `probs`, in nats.
    epistemic_entropy : array of shape (rows,)
        What the label would say about the weights: the part of the entropy that more data would remove.
    aleatoric_entropy : array of shape (rows,)
        The rest: how far the classes overlap.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from aebgpu import PBPClassifier
    >>> X, y = load_iris(return_X_y=True)
    >>> PBPClassifier(random_state=0).fit(X, y).predict_distribution(X[:5])
    Categorical(rows=5, classes=3)
    """

    def __init__(self, probs: Tensor, logit_mean: Tensor, logit_var: Tensor, form: Form) -> None:
        self._probs = probs
        self._logit_mean = logit_mean
        self._logit_var = logit_var
        self._form = form

    def __repr__(self) -> str:
        return f"Categorical(rows={self._probs.shape[0]}, classes={self._probs.shape[1]})"

    @property
    def probs(self) -> Any:
        return self._form.give(self._probs)

    @property
    def entropy(self) -> Any:
        return self._form.give(self._entropy)

    @property
    def epistemic_entropy(self) -> Any:
        return self._form.give(self._epistemic)

    @property
    def aleatoric_entropy(self) -> Any:
        return self._form.give(self._entropy - self._epistemic)

    @cached_property
    def _entropy(self) -> Tensor:
        return torch.cat([entropy(self._probs[rows]) for rows in self._blocks(1)])

    @cached_property
    @ordinary_tensors()
    def _epistemic(self) -> Tensor:
        parts = [
            epistemic_entropy(self._logit_mean[None, rows], self._logit_var[None, rows], 1.0)
            for rows in self._blocks(DRAWS)
        ]
        return torch.cat(parts).minimum(self._entropy)

    def _blocks(self, copies: int) -> list[slice]:
        rows, classes = self._probs.shape
        return list(arrays.blocks(rows, copies * classes, self._probs.device))
