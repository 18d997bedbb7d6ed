"""A likelihood for classes."""

import functools
import math

import torch
from torch import Tensor

from aebgpu.kernels.activation import HERMITE
from aebgpu.nn.gaussian import Gaussian
from aebgpu.nn.likelihood import require_gaussian, row_sums
from aebgpu.nn.steering import steered
from aebgpu.nn.tape import Taped
from aebgpu.ops import categorical
from aebgpu.ops.layers.layer_support import can_wait
from aebgpu.ops.pbp import likelihoods

_BOUND_STEPS = 4
_DRAWN_AT_ONCE = 2**22  # logits, over all rows and draws


class ClassPrediction:
    """The class probabilities of each row, and its uncertainty in nats, split into the model's and the data's.

    `CategoricalLikelihood.predictive` makes it. Each attribute is worked out when it is read.

    Parameters
    ----------
    logits : Gaussian of shape (..., outputs)

    Attributes
    ----------
    probs, log_probs : Tensor of shape (..., classes)
    entropy : Tensor of shape (...)
        −Σ p log p.
    epistemic_entropy : Tensor of shape (...)
        What the label would say about the weights: the part of the entropy that more data would remove. It is
        estimated from 32 fixed draws of the logits.
    aleatoric_entropy : Tensor of shape (...)
        The rest: how far the classes overlap.

    Examples
    --------
    >>> import torch
    >>> from aebgpu import nn
    >>> logits = nn.Gaussian(torch.zeros(2, 1), torch.tensor([[0.0], [100.0]]))
    >>> prediction = nn.CategoricalLikelihood().predictive(logits)
    >>> prediction.entropy
    tensor([0.6931, 0.6931])
    >>> (prediction.epistemic_entropy > prediction.aleatoric_entropy).tolist()
    [False, True]
    """

    def __init__(self, logits: Gaussian) -> None:
        self._logits = logits

    def __repr__(self) -> str:
        return f"ClassPrediction(shape={tuple(self._logits.shape[:-1])}, classes={_count_classes(self._logits)})"

    @functools.cached_property
    def log_probs(self) -> Tensor:
        return categorical.class_log_probs(self._logits.mean, self._logits.var, 1)

    @property
    def probs(self) -> Tensor:
        return self.log_probs.exp()

    @property
    def entropy(self) -> Tensor:
        return categorical.entropy(self.probs)

    @functools.cached_property
    def epistemic_entropy(self) -> Tensor:
        *shape, outputs = self._logits.shape
        rows = max(_DRAWN_AT_ONCE // (categorical.DRAWS * outputs), 1)
        means, variances = (moment.reshape(1, -1, outputs).split(rows, 1) for moment in self._logits)
        parts = [categorical.epistemic_entropy(mean, var, 1) for mean, var in zip(means, variances, strict=True)]
        return torch.cat(parts).view(shape).to(self._logits.dtype).minimum(self.entropy)

    @property
    def aleatoric_entropy(self) -> Tensor:
        return self.entropy - self.epistemic_entropy


class CategoricalLikelihood(Taped):
    """Classes from Gaussian logits, as `PBPClassifier` defines them. It has no parameters.

    Called as `likelihood(output, y)`, it gives the log probability of each row's labels. The output is a `Gaussian`
    (rows, ..., classes), and y holds the classes' numbers, (rows, ...). With the logits' means m and variances v,

        p = softmax(m / √(1 + π v̄ / 4)),   where v̄ is the mean of v.

    A single logit stands for two classes, and the second has the probability Φ(m / √(1 + v)). Note that this is a
    probit, which is 1.6 times as steep as the sigmoid of a model that was trained with `BCEWithLogitsLoss`.

    Under `optim.ADF`, the derivatives are those that the estimators train with, in which each margin between two
    classes shrinks by its own uncertainty.

    Examples
    --------
    >>> import torch
    >>> from aebgpu import nn
    >>> likelihood = nn.CategoricalLikelihood()
    >>> logits = nn.Gaussian(torch.tensor([[2.0, 0.0], [2.0, 0.0]]), torch.tensor([[0.0, 0.0], [9.0, 9.0]]))
    >>> likelihood.predictive(logits).probs
    tensor([[0.8808, 0.1192],
            [0.6691, 0.3309]])
    >>> likelihood(logits, torch.tensor([0, 1])).exp()
    tensor([0.8808, 0.3309])
    """

    def forward(self, output: Gaussian, y: Tensor) -> Tensor:
        """log p(y), one value for each row on dimension 0."""
        labels, spoiler = _checked_labels(output, y)
        if not (key := self.tape_key()):
            return _log_probability(output, labels, spoiler)
        with torch.no_grad():
            log_z = _log_probability(output, labels, spoiler)
            derivatives = likelihoods.probit if output.shape[-1] == 1 else likelihoods.softmax
            slope, curvature, _ = derivatives(labels.to(output.dtype), output.mean, output.var, spoiler)
            slope = slope + spoiler
            slopes = [slope, (slope.square() - curvature) / 2]
        return steered(log_z, key, [], [output.mean, output.var], slopes)

    def expected_log_prob(self, output: Gaussian, y: Tensor) -> Tensor:
        """E log p(y | f) over f ~ `output`, for each row: the data term of variational inference.

        For a single logit it is taken by quadrature. For more it is a lower bound, which is tight at small variances.
        """
        labels, spoiler = _checked_labels(output, y)
        mean, var = output
        if mean.shape[-1] == 1:
            z, weight = mean.new_tensor(HERMITE).unbind(1)
            margins = (2 * labels - 1) * mean + var.clamp(min=torch.finfo(var.dtype).tiny).sqrt() * z
            each = (weight * torch.special.log_ndtr(margins)).sum(-1, keepdim=True)
        else:
            each = mean.gather(-1, labels) - _bound_on_logsumexp(mean, var)
        return row_sums(each + spoiler)

    def predictive(self, output: Gaussian) -> ClassPrediction:
        """The probabilities of the classes, and the split of their entropy, for logits (..., outputs)."""
        require_gaussian(output)
        if not output.ndim:
            raise ValueError("the output has no dimensions, but needs its logits on the last")
        return ClassPrediction(output)


def _bound_on_logsumexp(mean: Tensor, var: Tensor) -> Tensor:
    """For any a, Jensen's inequality gives E log Σ exp f ≤ Σ a² v / 2 + log Σ exp(m + (1/2 − a) v).

    The best a is the softmax of that exponent, and damped steps approach it.
    """
    with torch.no_grad():
        rate = 1 / (1 + var.amax(-1, keepdim=True) / 2)
        a = categorical.class_log_probs(mean, var, 1).exp()
        for _ in range(_BOUND_STEPS):
            a = a.lerp((mean + (0.5 - a) * var).softmax(-1), rate)
    return (a.square() * var).sum(-1, keepdim=True) / 2 + (mean + (0.5 - a) * var).logsumexp(-1, keepdim=True)


def _count_classes(logits: Gaussian) -> int:
    return max(logits.shape[-1], 2)


def _log_probability(output: Gaussian, labels: Tensor, spoiler: Tensor) -> Tensor:
    return row_sums(categorical.class_log_probs(output.mean, output.var, 1).gather(-1, labels) + spoiler)


def _checked_labels(output: Gaussian, y: Tensor) -> tuple[Tensor, Tensor]:
    """The labels as (rows, ..., 1), and a term that is zero, or NaN for a wrong label where a graph cannot raise."""
    require_gaussian(output)
    if not isinstance(y, Tensor):
        raise TypeError(f"y must be a tensor, not {type(y).__name__}")
    if y.device != output.device:
        raise ValueError(f"y is on {y.device}, but the output is on {output.device}")
    shape = tuple(output.shape)
    if len(shape) < 2 or tuple(y.shape) not in (shape[:-1], (*shape[:-1], 1)):
        raise ValueError(
            f"y has shape {tuple(y.shape)} and the output {shape}, but logits (rows, ..., classes) need the "
            "classes' numbers (rows, ...)"
        )
    classes = _count_classes(output)
    given = y.reshape(*shape[:-1], 1)
    labels = given.long().clamp(0, classes - 1)
    is_wrong = labels != given
    if can_wait(y) and is_wrong.any():
        raise ValueError(f"y holds the label {given[is_wrong][0].item()}, but the classes are 0 to {classes - 1}")
    return labels, torch.zeros_like(given, dtype=output.dtype).masked_fill(is_wrong, math.nan)
