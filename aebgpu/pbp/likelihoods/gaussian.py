"""Real targets with Gaussian noise, which may depend on the inputs, and perhaps with bounds."""

import dataclasses
import math
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from aebgpu.kernels.caching import cached_property
from aebgpu.kernels.constants import MAX_ERROR, MAX_INPUT, MAX_LOG_NOISE
from aebgpu.kernels.stack import GAUSSIAN, HETEROSCEDASTIC, LikelihoodKind
from aebgpu.pbp.inputs.arrays import CPU, Form
from aebgpu.pbp.inputs.moments import Moments
from aebgpu.pbp.likelihoods.base import Forward, HeldOut, Likelihood, Sweep, collect
from aebgpu.pbp.likelihoods.calibration import Calibration, fit_calibration
from aebgpu.pbp.likelihoods.components import Members, Support
from aebgpu.pbp.likelihoods.mixture import Mixture
from aebgpu.pbp.networks.ensemble import Outputs
from aebgpu.pbp.networks.view import Affine
from aebgpu.pbp.records import ON_HOST, map_tensors

TARGETS = "auto", "real", "positive", "count", "share"
_FREEDOM = 4  # of the Student's t that scores held-out rows, so that no one row decides when to stop
_CLEARANCE = 0.002  # of the mean from a bound, in standard deviations of the noise
_DOUBTFUL_CLEARANCE = 0.2  # and in those of the doubt
_LIFTS = 1e-3 * np.sinh(np.linspace(-22, 22, 111))
_LEAST_EXPLAINED = 0.9  # of the training rows' squared errors, by the predicted variance
_TOTAL_LEEWAY = 0.015  # of a bounded target's total
_MOST_SURPRISE = 16.0
_SKEWED = 2.0  # a bounded target's standard deviation over its mean
_LARGE_LIFT = 0.25
_FARTHEST = 5.0
_TRACE = 1e-6
_STALE_SCALE = 2.0


@dataclass(frozen=True, eq=False)
class Regression(Likelihood):
    """The networks predict (y − shift) / scale. Tensors have one value for each target."""

    heteroscedastic: bool
    target: str
    flat: bool
    """Whether the caller's `y` has one dimension."""
    shift: Tensor
    scale: Tensor
    varies: Tensor
    """One, or zero for a target that was constant when it was scaled."""
    low: Tensor
    high: Tensor
    """The bounds of `y`, which may be infinite."""
    calibration: Calibration
    seen: Moments = field(metadata=ON_HOST)

    name: ClassVar[str] = "regression"

    @classmethod
    def start(cls, heteroscedastic: bool, target: str, flat: bool, count: int) -> Self:
        """For `count` targets, of which nothing has been seen."""
        zeros = torch.zeros(count, dtype=torch.float64)
        bounds = zeros - torch.inf, zeros + torch.inf
        return cls(
            heteroscedastic,
            target,
            flat,
            zeros,
            zeros + 1,
            zeros,
            *bounds,
            Calibration.none(count),
            Moments.none(count),
        )

    @property
    def kind(self) -> LikelihoodKind:
        return HETEROSCEDASTIC if self.heteroscedastic else GAUSSIAN

    @property
    def outputs(self) -> int:
        return self.kind.outputs_per_noise * self.located

    @property
    def located(self) -> int:
        return self.shift.shape[0]

    def targets(self, y: Tensor) -> Tensor:
        return ((y - self.shift) / self.scale).clamp(-MAX_INPUT, MAX_INPUT)

    def as_outputs(self, targets: Tensor) -> Tensor:
        """Far from zero, a bounded target's value is a rare event. Another's would only derail least squares."""
        reach = torch.where(self.low == 0, MAX_ERROR, _FARTHEST).to(targets)
        return targets.clamp(-reach, reach)

    def loss(self, outputs: Outputs, targets: Tensor, shares: Tensor) -> Tensor:
        """Under a Student's t, at its best scale."""

        def mean(values: Tensor) -> Tensor:
            return shares[:, None] @ values.double()

        total = outputs.var[..., : self.located] + self._log_noise(outputs).exp()
        squares = (targets - outputs.mean[..., : self.located]).square() / total
        with torch.no_grad():
            scale = mean(squares.sqrt()).square() + 1e-30
            for _ in range(2):
                scale = scale * mean((_FREEDOM + 1) / (_FREEDOM * scale / squares + 1)) + 1e-30
        losses = (total * scale).log() + (_FREEDOM + 1) * (squares / (_FREEDOM * scale)).log1p()
        return 0.5 * mean(losses).mean((1, 2)) - math.log(3 / 8)

    def seeing(self, seen: Moments) -> Self:
        seen = self.seen.merge(seen)
        is_positive = (seen.low >= 0) & (self.target != "real")
        is_share = is_positive & (seen.high <= 1) & (self.target in ("auto", "share"))
        low, high = torch.stack([torch.where(is_positive, 0, -torch.inf), torch.where(is_share, 1, torch.inf)]).to(
            self.shift
        )
        return dataclasses.replace(self, low=low, high=high, seen=seen)

    def unseeing(self) -> Self:
        return dataclasses.replace(self, seen=Moments.none(self.located))

    def noise_std(self, noise: np.ndarray) -> np.ndarray:
        return np.sqrt(noise) * self.scale.cpu().numpy()

    def rescaled(self) -> tuple[Self, Affine | None]:
        """A constant target has no scale of its own. The more rows agree, the smaller the one that it gets."""
        std = self.seen.std
        size = torch.where(self.seen.mean == 0, 1, self.seen.mean.abs())
        scale = torch.where(std > 0, std, size / self.seen.weight.clamp(min=1).sqrt())
        if (scale < 1e-150).any() or ((std == 0) & (self.seen.high > self.seen.low)).any():
            raise ValueError("y has values too small to square in float64. Multiply them by a power of ten.")
        shift, scale, varies = torch.stack([self.seen.mean, scale, (std > 0).double()]).to(self.shift.device)
        ratio = self.scale / scale
        calibration = self.calibration.in_units(ratio)
        new = dataclasses.replace(self, shift=shift, scale=scale, varies=varies, calibration=calibration)
        return new, Affine(ratio, (self.shift - shift) / scale)

    @property
    def is_degenerate(self) -> bool:
        return not self.varies.any()

    @property
    def is_stale(self) -> bool:
        return bool((self.seen.std > _STALE_SCALE * (self.scale * self.varies).cpu()).any())

    def calibrated(self, held_out: HeldOut) -> Self:
        own = held_out.own
        moments = own.mean[0, :, : self.located], own.var[0, :, : self.located], self._log_noise(own)[0]
        calibration = fit_calibration(held_out, *moments)
        return dataclasses.replace(self, calibration=Calibration(*(each.to(self.shift.device) for each in calibration)))

    def uncalibrated(self) -> Self:
        return dataclasses.replace(self, calibration=Calibration.none(self.located, self.shift.device))

    def balanced(self, sweep: Sweep) -> Self:
        """Lift the means by the multiple of the noise's standard deviation that brings their total near the targets'.

        Rows that surprise raise their own noise and so count less, which draws a skewed target towards its mode. And
        the held-out rows may have missed the rare events, so the noise must also allow for the training rows' errors.
        """
        lifts = self.shift.new_tensor(_LIFTS.tolist())

        def terms(outputs: Outputs, targets: Tensor, weight: Tensor) -> Tensor:
            centre, epistemic, aleatoric = self._standard_moments(outputs)
            sizes = targets - self.support.low.nan_to_num(neginf=0)
            squares = (targets - centre).square()
            lifted = self._bounded(outputs, self._noise(outputs), lifts[:, None, None])
            return weight.double() @ torch.cat([torch.stack([sizes, squares, epistemic, aleatoric]), lifted - targets])

        size, squares, epistemic, aleatoric, *surpluses = sweep(terms).cpu().numpy()
        # Without a bound no total is promised, and the mean of a few wild targets is no better than the fit's.
        leeway = np.where(self.low.isfinite().cpu(), _TOTAL_LEEWAY * size, 2 * squares**0.5)
        goals = surpluses[len(_LIFTS) // 2].clip(-leeway, leeway)
        lift = np.array(
            [np.interp(goal, each, _LIFTS) for goal, each in zip(goals, np.transpose(surpluses), strict=True)]
        )
        least = self.support.noise.total_var * self.shift.new_tensor(
            (_LEAST_EXPLAINED * squares - epistemic) / aleatoric
        )
        calibration = self.calibration.with_total_var(least, torch.full_like(least, torch.inf))
        return dataclasses.replace(self, calibration=calibration._replace(lift=self.shift.new_tensor(lift)))

    @property
    def is_skewed(self) -> bool:
        return bool((_SKEWED * (self.shift - self.low) < self.scale).any())

    @property
    def hides_a_bias(self) -> bool:
        return self.calibration.lift.max().item() > _LARGE_LIFT and self.is_skewed

    def adapted(self, outputs: Outputs, targets: Tensor, rates: Tensor) -> Self:
        """The noise answers for its share of each row's squared error."""
        centre, epistemic, aleatoric = self._standard_moments(outputs)
        total = epistemic + aleatoric
        surprise = ((targets - centre).square() / total).clamp(max=_MOST_SURPRISE) - 1
        change = 1 + rates.double() @ (surprise * aleatoric / total)
        return dataclasses.replace(self, calibration=self.calibration.with_noise_times(change))

    def mean(self, outputs: Outputs) -> Tensor:
        """(rows, targets), in the caller's units."""
        return self._raw(self._bounded(outputs, self._noise(outputs), self.calibration.lift))

    def mean_and_std(self, outputs: Outputs) -> tuple[Tensor, Tensor]:
        members = self._members(outputs)
        epistemic, aleatoric = self.support.variances(members)
        return members.centre, (epistemic + aleatoric).sqrt() * self.scale

    def distribution(self, forward: Forward, rows: int, form: Form) -> Mixture:
        members = Members(*collect(forward, rows, self._members, None if form.device else CPU))
        support = map_tensors(self.support, lambda tensor: tensor.to(members.centre.device))
        return Mixture(members, support, self.flat, self.target != "auto", form)

    def draws(self, outputs: Outputs, own: Tensor, doubt: Tensor) -> Tensor:
        deviations = (self.calibration.model_std * own + doubt) * self.scale
        values = self.mean(outputs) + deviations
        if self.support.is_bounded:  # a trace of the excess keeps the draws' order, which Thompson sampling needs
            inside = values.clamp(self.low, self.high)
            excess = (values - inside) / self.scale
            values = inside - _TRACE * self.scale * excess.sign() / (1 + excess.abs())
        return values.squeeze(-1) if self.flat else values

    def moments(self, outputs: Outputs) -> tuple[Tensor, Tensor]:
        members = self._members(outputs)
        return members.centre, self.support.variances(members)[0] * self.scale.square()

    def exported(self, outputs: Outputs, level: float) -> dict[str, Tensor]:
        mean, std = self.mean_and_std(outputs)
        components = self.support.components(self._members(outputs))
        lower, upper = (self.support.raw(components.quantile((1 + side * level) / 2)) for side in (-1, 1))
        results = {"mean": mean, "std": std, "lower": lower, "upper": upper}
        return {name: values.squeeze(-1) if self.flat else values for name, values in results.items()}

    def exported_facts(self, level: float) -> dict[str, Any]:
        return {"level": level}

    @cached_property
    def support(self) -> Support:
        return Support.of(self.shift, self.scale, self.low, self.high, self.calibration, self.target == "count")

    def state(self) -> dict[str, Any]:
        seen = self.seen
        return {
            "heteroscedastic": self.heteroscedastic,
            "target": self.target,
            "flat": self.flat,
            "shift": self.shift,
            "scale": self.scale,
            "varies": self.varies,
            "low": self.low,
            "high": self.high,
            "calibration": torch.stack(self.calibration),
            "seen": torch.stack([seen.weight, seen.mean, seen.scatter, seen.low, seen.high]),
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        vectors = [state[name] for name in ("shift", "scale", "varies", "low", "high")]
        if {each.shape for each in (*vectors, *state["calibration"], *state["seen"])} != {(len(vectors[0]),)}:
            raise ValueError("the targets' tensors differ in shape")
        records: dict[str, Any] = {"calibration": Calibration(*state["calibration"]), "seen": Moments(*state["seen"])}
        return cls(**state | records)

    def _centre(self, outputs: Outputs) -> Tensor:
        """Summed in float64, in which the order does not matter. torch picks that by the number of rows."""
        return outputs.mean[..., : self.located].double().mean(0).to(outputs.mean.dtype)

    def _log_noise(self, outputs: Outputs) -> Tensor:
        """(members, rows, targets), before calibration."""
        if not self.heteroscedastic:
            return outputs.log_noise.expand_as(outputs.mean)
        return outputs.log_noise + outputs.mean[..., self.located :].clamp(-MAX_LOG_NOISE, MAX_LOG_NOISE)

    def _noise(self, outputs: Outputs) -> Tensor:
        """(members, rows, targets): the median noise variance, calibrated."""
        calibration = self.calibration
        log_noise = torch.addcmul(calibration.log_noise_offset, calibration.log_noise_slope, self._log_noise(outputs))
        return log_noise.minimum(calibration.most_log_noise).exp()

    def _bounded(self, outputs: Outputs, noise: Tensor, lift: Tensor) -> Tensor:
        """The lifted mean. It keeps clear of the bounds, the more so where the row is new."""
        std = noise.mean(0).sqrt()
        lifted = torch.addcmul(self._centre(outputs), lift, std)
        support = self.support
        if not support.is_bounded:
            return lifted
        doubt_std = (outputs.doubt + 1e-30).sqrt()  # whose gradient is finite
        clearance = (_CLEARANCE * std + _DOUBTFUL_CLEARANCE * doubt_std).minimum(support.widest_clearance)
        return lifted.clamp(support.low + clearance, support.high - clearance)

    def _members(self, outputs: Outputs) -> Members:
        noise = self._noise(outputs)
        model_std = self.calibration.model_std.float()
        deviation = model_std * (outputs.mean[..., : self.located] - self._centre(outputs))
        var = torch.addcmul(outputs.doubt, outputs.var[..., : self.located], model_std.square())
        centre = self._bounded(outputs, noise, self.calibration.lift)
        return Members(self._raw(centre), *(each.transpose(0, 1) for each in (deviation, var, noise.float())))

    def _standard_moments(self, outputs: Outputs) -> tuple[Tensor, Tensor, Tensor]:
        """The mean, and the epistemic and aleatoric variances."""
        members = self._members(outputs)
        return self.support.standard(members.centre), *self.support.variances(members)

    def _raw(self, standard: Tensor) -> Tensor:
        return torch.addcmul(self.shift, standard, self._varying_scale)

    @cached_property
    def _varying_scale(self) -> Tensor:
        return self.scale * self.varies
