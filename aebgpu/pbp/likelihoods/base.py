"""What a likelihood supplies. Nothing outside its own file asks which kind it is."""

import abc
import dataclasses
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from aebgpu.kernels.stack import LikelihoodKind
from aebgpu.pbp.inputs.arrays import Form
from aebgpu.pbp.inputs.moments import Moments
from aebgpu.pbp.networks.ensemble import Outputs
from aebgpu.pbp.networks.view import Affine

Sweep = Callable[[Callable[[Outputs, Tensor, Tensor], Tensor]], Tensor]
"""Sums a function of the outputs, the targets and the weights of some rows over all the training rows."""
Forward = Callable[[Callable[[slice, Outputs], None]], None]
"""Hands the outputs for each block of the caller's rows to a function, perhaps from several threads."""


class HeldOut(NamedTuple):
    """The rows that members left out, on the CPU."""

    own: Outputs
    """Of the member that left each row out, as if there were one member."""
    others_mean: Tensor
    """(rows, located): the mean of the other members, which have fitted the row."""
    others_scatter: Tensor
    """The variance among those."""
    members: int
    targets: Tensor
    weight: Tensor
    """(rows,) float64, summing to the effective number of rows."""


@dataclass(frozen=True, eq=False)
class Likelihood(abc.ABC):
    """It owns its targets' encoding, the number of outputs, the held-out loss, calibration, the predictive
    distribution and its saved state. `y` is in the caller's units, and `targets` are as the kernels take them.
    """

    name: ClassVar[str]
    """In the model file."""
    by_name: ClassVar[dict[str, type["Likelihood"]]] = {}

    def __init_subclass__(cls) -> None:
        Likelihood.by_name[cls.name] = cls

    @property
    @abc.abstractmethod
    def kind(self) -> LikelihoodKind: ...

    @property
    @abc.abstractmethod
    def outputs(self) -> int: ...

    @property
    def located(self) -> int:
        """How many of the outputs, from the first on, say where the target lies. The rest shape its noise."""
        return self.outputs

    def targets(self, y: Tensor) -> Tensor:
        return y

    @abc.abstractmethod
    def as_outputs(self, targets: Tensor) -> Tensor:
        """(rows, located): outputs that would fit these targets, which the head learns by least squares."""

    @property
    def span(self) -> tuple[float, float] | None:
        """The range of `as_outputs`, if outputs beyond it all say the same."""
        return None

    def summaries(self, y: np.ndarray) -> np.ndarray:
        """(rows, a few): the numbers whose means describe a category of an input column."""
        return y[:, :4]

    @abc.abstractmethod
    def loss(self, outputs: Outputs, targets: Tensor, shares: Tensor) -> Tensor:
        """(fits,): minus the mean log-likelihood, as if calibrated, of rows (fits, rows) with these `shares` of it."""

    def unit(self, var: Tensor) -> float:
        """The factor that brings a view's outputs, which have these variances, to the scale of `as_outputs`."""
        return 1.0

    def residuals(self, mean: Tensor, var: Tensor, targets: Tensor) -> Tensor:
        """(rows, any): the errors of the located outputs, by which a stream judges its model."""
        return self.as_outputs(targets) - mean

    def seeing(self, seen: Moments) -> Self:
        """Once `y` has had these moments, as well as any earlier ones."""
        return self

    def unseeing(self) -> Self:
        """For rows that replace the earlier ones."""
        return self

    def noise_std(self, noise: np.ndarray) -> np.ndarray:
        """In the caller's units, for base noise variances (..., noises)."""
        return np.sqrt(noise)

    def rescaled(self) -> tuple[Self, Affine | None]:
        """With the scale that the targets so far call for, and the change to the located outputs that goes with it."""
        return self, None

    @property
    def is_degenerate(self) -> bool:
        """Whether it was scaled to targets that never varied, from which the networks learn only to be too sure."""
        return False

    @property
    def is_stale(self) -> bool:
        """Whether the targets so far have outgrown its scale."""
        return False

    def calibrated(self, held_out: HeldOut) -> Self:
        return self

    def uncalibrated(self) -> Self:
        return self

    def balanced(self, sweep: Sweep) -> Self:
        """A last adjustment, on the training rows."""
        return self

    @property
    def is_skewed(self) -> bool:
        """Whether the targets' mean is so small that one rare event moves a network by more."""
        return False

    @property
    def hides_a_bias(self) -> bool:
        """Whether `balanced` had to move the networks' means far. That holds only while they stay as they are."""
        return False

    def adapted(self, outputs: Outputs, targets: Tensor, rates: Tensor) -> Self:
        """Calibrated a little further on a stream's rows before they are learnt. Each counts by its rate."""
        return self

    @abc.abstractmethod
    def distribution(self, forward: Forward, rows: int, form: Form) -> Any:
        """What `predict_distribution` gives."""

    @abc.abstractmethod
    def draws(self, outputs: Outputs, own: Tensor, doubt: Tensor) -> Tensor:
        """(draws, rows, ...): what `sample_functions` gives, for deviations (draws, rows, located) of the outputs."""

    def moments(self, outputs: Outputs) -> tuple[Tensor, Tensor]:
        """What `to_module` gives: a mean and a variance (rows, located)."""
        mean, var = pooled(outputs, self.located)
        return mean, var + outputs.doubt

    def exported(self, outputs: Outputs, level: float) -> dict[str, Tensor]:
        """The outputs of an exported graph."""
        return dict(zip(("mean", "var"), self.moments(outputs), strict=True))

    def exported_facts(self, level: float) -> dict[str, Any]:
        """What a caller needs to read those outputs, for the graph's metadata."""
        return {}

    def state(self) -> dict[str, Any]:
        """Tensors and JSON values, from which `from_state` makes it again."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        return cls(**state)


def pooled(outputs: Outputs, located: int) -> tuple[Tensor, Tensor]:
    """The mean and the variance (rows, located) of the members' mixture, without the doubt."""
    mean = outputs.mean[..., :located]
    centre = mean.mean(0)
    return centre, torch.addcmul(outputs.var[..., :located], mean - centre, mean - centre).mean(0)


def collect(
    forward: Callable[[Callable[[slice, Any], None]], None],
    rows: int,
    function: Callable[[Any], Iterable[Tensor]],
    device: torch.device | None,
) -> list[Tensor]:
    """`function` of each block's outputs, joined along the first axis on `device`, or where they are if it is None."""
    results: dict[int, Tensor] = {}

    def keep(some: slice, outputs: Any) -> None:
        for index, part in enumerate(function(outputs)):
            if len(part) == rows:
                results[index] = part
                continue
            if index not in results:  # setdefault is atomic, should two threads both get here
                results.setdefault(index, part.new_empty(rows, *part.shape[1:], device=device or part.device))
            results[index][some] = part

    forward(keep)
    return [results[index] for index in range(len(results))]
