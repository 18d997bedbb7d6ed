"""All that a fitted model knows."""

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from aebgpu.kernels.constants import MAX_LOG_NOISE
from aebgpu.kernels.stack import HETEROSCEDASTIC, Shape, Stack
from aebgpu.pbp.modes import ordinary_tensors
from aebgpu.pbp.scaling import Scaling, Statistics
from aebgpu.pbp.settings import Settings

GAMMA_START = 6.0
"""Both parameters of the Gamma prior on the noise precision, and the shape of the one on the weights' precision."""
_YOUNG_ROWS = 20
_RESCALE_GROWTH = 1.1  # a stream's scaling is renewed whenever its rows have grown by this factor


@dataclass(frozen=True)
class Posterior:
    """The members of one model. Nothing changes it in place, so a fit that fails leaves the last one whole."""

    shape: Shape
    mean: Tensor
    var: Tensor
    noise: Tensor
    prior: Tensor
    """(members, 2): the Gamma posterior on the weights' precision."""
    factors: Tensor
    """(members, 3, weights): the prior's EP factors, or none if the prior is not refined."""
    spread: Tensor
    """(targets,): calibration. It multiplies the outputs' distances from their mean, or a classifier's logits."""
    tail: Tensor
    """(noises,): calibration. The standard deviation of a row's log noise about its prediction."""
    scaling: Scaling
    seen: Statistics
    seed: int
    turns: int
    """Passes through rows so far. With the seed, it keys the next one's order."""
    absorbed: int
    """How many rows a member remembers. It sets the automatic batch size."""

    @classmethod
    def start(cls, shape: Shape, settings: Settings, seed: int, seen: Statistics) -> "Posterior":
        members, random = settings.n_estimators, np.random.default_rng(seed)
        mean = torch.from_numpy(random.standard_normal((members, shape.weights), np.float32))
        for layer in shape.layers(mean):
            layer *= settings.init_scale / layer.shape[-1] ** 0.5
        log_noise_weights(shape, mean).zero_()
        float64: dict[str, Any] = {"dtype": torch.float64}
        factors = torch.zeros(members, 3, shape.weights if settings.refine_prior else 0, **float64)
        factors[:, 0] = 1 / settings.prior_var
        return cls(
            shape=shape,
            mean=mean,
            var=torch.full_like(mean, settings.prior_var),
            noise=torch.full((members, shape.noises, 2), GAMMA_START, **float64),
            prior=torch.tensor([GAMMA_START, (GAMMA_START - 1) * settings.prior_var], **float64).repeat(members, 1),
            factors=factors,
            spread=torch.ones(shape.targets, **float64),
            tail=torch.zeros(shape.noises, **float64),
            scaling=Scaling.of(seen, settings, shape.noises > 0),
            seen=seen,
            seed=seed,
            turns=0,
            absorbed=0,
        )

    @property
    def stack(self) -> Stack:
        return Stack(self.shape, self.mean, self.var, self.noise)

    def to(self, device: torch.device) -> "Posterior":
        """Each device gets one copy, which is kept for the next call. The statistics stay on the CPU."""
        if self.mean.device == device:
            return self
        if device not in self._copies:
            with ordinary_tensors():
                self._copies[device] = dataclasses.replace(_moved(self, device), scaling=_moved(self.scaling, device))
        return self._copies[device]

    @functools.cached_property
    def _copies(self) -> dict[torch.device, "Posterior"]:
        return {}

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def check_continuation(self, shape: Shape, settings: Settings) -> None:
        for what, before, now in (
            ("hidden_layer_sizes", self.shape.sizes[1:-1], shape.sizes[1:-1]),
            ("number of targets", self.shape.targets, shape.targets),
            ("likelihood", self.shape.likelihood.name, shape.likelihood.name),
            ("n_estimators", len(self.mean), settings.n_estimators),
            ("refine_prior", self.factors.numel() > 0, settings.refine_prior),
        ):
            if before != now:
                raise ValueError(
                    f"The model was fitted with {what} {before}, and cannot go on with {now}. "
                    "Restore it, or start again with fit and warm_start=False."
                )

    def continued(self, seen: Statistics, settings: Settings, streaming: bool) -> "Posterior":
        """Ready for rows with these statistics, which add to the earlier ones in a stream and else replace them."""
        if streaming:
            seen = self.seen.merge(seen)
            if seen.rows < _RESCALE_GROWTH * self.scaling.rows:
                return dataclasses.replace(self, seen=seen)
        return self.rescaled(seen, settings)

    def rescaled(self, seen: Statistics, settings: Settings) -> "Posterior":
        """The same networks, as nearly as independent weights allow, on the scaling that `seen` calls for.

        What was learnt from a handful of rows, or from a constant target, is worth less than the prior. Converting
        it would tie the prior to a scale that was wrong, so it is left as it is.
        """
        old, new = self.scaling, _moved(Scaling.of(seen, settings, self.shape.noises > 0), self.mean.device)
        if old.rows < _YOUNG_ROWS or (self.shape.noises and not self.seen.y_scatter.any()):
            return dataclasses.replace(self, scaling=new, seen=seen)
        prior = prior_precision(self.factors, settings)
        mean, learnt = self.mean.double(), 1 / self.var.double() - prior
        (first, *_, last), (first_learnt, *_, last_learnt) = self.shape.layers(mean), self.shape.layers(learnt)

        def times(weights: Tensor, conversion: Tensor) -> Tensor:
            return weights @ conversion if conversion.ndim == 2 else weights * conversion

        def plausible(converted: Tensor, before: Tensor) -> Tensor:
            limit = (2 * before.norm(dim=-1, keepdim=True)).clamp(min=3 * settings.prior_var**0.5)
            return converted.clamp(-limit, limit)

        offset = new.inputs(old.x_shift)
        first[..., :-1] = plausible(times(first[..., :-1], new.conversion(old).t()), first[..., :-1])
        first[..., -1] -= first[..., :-1] @ offset
        first_learnt[..., :-1] = times(first_learnt[..., :-1].clamp(min=0), old.conversion(new).square())

        targets, ratio, noise = self.shape.noises, (old.y_scale / new.y_scale)[:, None], self.noise.clone()
        if targets:
            last[:, :targets] *= ratio
            last[:, :targets, -1] += new.targets(old.y_shift) * last.shape[-1] ** 0.5
            last_learnt[:, :targets] = last_learnt[:, :targets].clamp(min=0) / ratio.square()
            noise[..., 1:] *= ratio.square()
        var = 1 / (learnt + prior)
        return dataclasses.replace(self, mean=mean.float(), var=var.float(), noise=noise, scaling=new, seen=seen)


def prior_precision(factors: Tensor, settings: Settings) -> Tensor | float:
    return factors[:, 0] if factors.numel() else 1 / settings.prior_var


def log_noise_weights(shape: Shape, flat: Tensor) -> Tensor:
    """A view of the weights of the outputs that give the log noise. Other likelihoods have none."""
    outputs = shape.noises if shape.likelihood == HETEROSCEDASTIC else 0
    return flat[..., shape.weights - outputs * (shape.sizes[-2] + 1) :]


def base_noise(noise: Tensor) -> Tensor:
    """The expected noise variances under Gamma posteriors (..., 2) on their precisions."""
    a, b = noise.unbind(-1)
    return b / (a - 1)


def row_noise(stack: Stack, out_mean: Tensor) -> Tensor:
    """The noise variances (members, rows or 1, noises) for the means of the outputs (members, rows, outputs)."""
    noise = base_noise(stack.noise).to(out_mean.dtype)[:, None]
    if stack.shape.likelihood == HETEROSCEDASTIC:
        return noise * out_mean[..., stack.shape.noises :].clamp(-MAX_LOG_NOISE, MAX_LOG_NOISE).exp()
    return noise


def _moved(record: Any, device: torch.device) -> Any:
    tensors = {name: value.to(device) for name, value in vars(record).items() if isinstance(value, Tensor)}
    return dataclasses.replace(record, **tensors)
