"""The networks of one view while they train, from one or more fits. They share every launch."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from aebgpu.kernels.stack import Stack, Visits, upload
from aebgpu.ops import cost
from aebgpu.ops.pbp import adf, schedule
from aebgpu.ops.pbp.minibatch import minibatch
from aebgpu.ops.pbp.refine import refine
from aebgpu.ops.pbp.sweep import sweep
from aebgpu.pbp.model import Model
from aebgpu.pbp.networks.view import View, base_noise, forget, log_noise_weights
from aebgpu.pbp.threads import serial_torch
from aebgpu.pbp.training import relevance, stopping
from aebgpu.pbp.training.feed import Chunk, Feed
from aebgpu.pbp.training.ranks import Ranks
from aebgpu.pbp.training.settings import Settings
from aebgpu.pbp.training.validation import Validation

_AVERAGE_POWER = 7  # epoch t counts as t to this power, which averages about the last quarter
_WIDEST_PRIOR = 2  # times prior_var
_FROZEN_VAR = 1e-20
_ADAPTED = "column_var", "prior", "factors"


@dataclass(frozen=True)
class State:
    """All that changes, which is what a checkpoint holds. Networks come fit after fit."""

    current: Stack
    candidate: Stack
    """The average of the latest epochs, or else `current` itself."""
    best: Stack
    """The candidate with the lowest held-out loss so far, or else `candidate` itself."""
    column_var: Tensor
    prior: Tensor
    factors: Tensor
    absorbed: Tensor
    """(fits,), on the CPU."""
    epochs_run: Tensor
    """(fits,), on the CPU. It falls behind once a fit's view has stopped."""
    steps: Tensor
    """(epochs, fits), on the CPU."""
    skipped: Tensor
    """(epochs, networks)"""
    noise_history: Tensor
    """(epochs, networks, noises)"""
    losses: Tensor
    """(epochs, fits)"""

    def tensors(self) -> dict[str, Tensor]:
        """By their names in a checkpoint."""
        stacks = {"": self.current, "average_": self.candidate, "best_": self.best}
        return {
            **{f"{prefix}mean": stack.mean for prefix, stack in stacks.items()},
            **{f"{prefix}var": stack.var for prefix, stack in stacks.items()},
            **{f"{prefix}noise": stack.noise for prefix, stack in stacks.items()},
            "column_var": self.column_var,
            "prior": self.prior,
            "factors": self.factors,
            "absorbed": self.absorbed,
            "epochs_run": self.epochs_run,
            "steps": self.steps,
            "skipped": self.skipped,
            "noise_history": self.noise_history,
            "losses": self.losses,
        }


class Cohort:
    """Nothing in it waits for the device."""

    def __init__(
        self, models: list[Model], index: int, feeds: list[Feed], settings: Settings, epochs: int, ranks: Ranks
    ) -> None:
        self._views = [model.ensemble.views[index] for model in models]
        self._settings = settings
        self._ranks = ranks
        self._members = models[0].ensemble.members
        self._first_turn = models[0].turns
        self._visits = Visits([])
        self._chunks: list[Chunk] = []
        self._thawed: Tensor | None = None
        view = self._views[0]
        self._schedule = schedule.Schedule.of(view.shape, settings.batch_size, epochs, view.mean.device.type)
        self._known = [model.mass.rows for model in models]
        self._may_sweep = settings.batch_size is None and view.mean.is_cpu and not ranks.distributed

        is_validated = any(len(feed.held_out) for feed in feeds)
        self._validation = Validation(feeds, view.inputs, self._members, models[0].likelihood) if is_validated else None
        self.state = self._start(epochs)
        self._retentions = np.array(
            [adf.weight_retention(settings.retention, model.mass.effective_rows) for model in models]
        )
        self._forgets = settings.retention < 1
        self._relevance = None
        if view.power and settings.relevance:
            self._relevance = relevance.Relevance(
                [model.scaling for model in models], self._members, view.inputs, view.power
            )
        self._weight_retentions = self._by_network(self._retentions).float() if self._forgets else None
        self._precision: Tensor | None = None

    @serial_torch()
    def begin(self, epoch: int, noise_learns: bool) -> None:
        """Forget some of the last epoch, and learn the inputs' relevance."""
        state = self.state
        settings = self._settings
        if self._precision is None and (self._forgets or self._relevance):
            self._precision = self._as_view(slice(None), state.current).prior_precision(settings.prior_var)
        if self._weight_retentions is not None and self._precision is not None:
            forget(state.current, self._precision, self._weight_retentions, settings.retention)
            absorbed = state.absorbed.numpy()
            absorbed[:] = np.where(self._is_running(epoch), (absorbed * self._retentions).round(), absorbed)
        if self._relevance and self._precision is not None and self._first_turn + epoch >= relevance.FIRST_EPOCH:
            before = state.column_var.clone()
            self._relevance.update(state.current, state.column_var, self._precision, settings.prior_var)
            self._keep_where_stopped(epoch, state.column_var, before)

        frozen = log_noise_weights(state.current.shape, state.current.var)
        self._thawed = None if noise_learns or not frozen.numel() else frozen.clone()
        if self._thawed is not None:
            frozen.fill_(_FROZEN_VAR)

    def absorb(self, epoch: int, chunks: list[Chunk]) -> None:
        """One chunk of each fit."""
        state = self.state
        stack = state.current
        turn = self._first_turn + epoch
        if chunks != self._chunks:
            self._chunks = chunks
            self._visits = Visits([rows for chunk in chunks for rows in chunk.rows(stack.shape.sizes[0])])
        totals = np.array([chunk.counts for chunk in chunks]) * self._is_running(epoch)[:, None]
        passes = list(map(self._batched, chunks, totals, state.absorbed.tolist(), self._known))
        swept = totals - np.stack([each.counts for each in passes])
        if swept.any():
            sweep(stack, self._visits, turn, torch.from_numpy(swept.ravel()), state.skipped[epoch])
        if (swept < totals).any():
            batches = schedule.batches(passes, [rows.count for rows in self._visits.rows], self._schedule.probe)
            minibatch(stack, self._visits, turn, batches, self._ranks.combine)
        state.steps.numpy()[epoch] += swept.max(1) + [each.steps for each in passes]
        state.absorbed.numpy()[:] += totals.max(1)

    def release_rows(self) -> None:
        self._chunks = []
        self._visits = Visits([])

    def end(self, epoch: int) -> None:
        """Refine the prior, average, and keep the networks if they are the best so far."""
        state = self.state
        settings = self._settings
        current = state.current
        if self._thawed is not None:
            log_noise_weights(current.shape, current.var).copy_(self._thawed)
        if settings.refine_prior:
            # A far wider prior revives idle weights, and only the exact sweep is quick enough to tame them again.
            least_precision = 0.0 if settings.batch_size == 1 else 1 / (_WIDEST_PRIOR * settings.prior_var)
            before = state.prior.clone(), state.factors.clone()
            refine(current.mean, current.var, state.prior, state.factors, least_precision)
            self._keep_where_stopped(epoch, state.prior, before[0])
            self._keep_where_stopped(epoch, state.factors, before[1])
        with serial_torch():
            state.noise_history[epoch] = base_noise(current.noise)
            if settings.average:
                for average, latest in zip(state.candidate[1:], current[1:], strict=True):
                    average.lerp_(latest, (_AVERAGE_POWER + 1) / (_AVERAGE_POWER + 1 + epoch))
        if self._validation and stopping.is_checked(epoch, len(state.losses)):
            self._keep_if_best(epoch, self._validation.loss(state.candidate))

    def view(self, fit: int) -> View:
        """The networks that one fit keeps."""
        own = slice(fit * self._members, (fit + 1) * self._members)
        view = self._as_view(own, self.state.best, self._views[fit])
        return dataclasses.replace(view, absorbed=int(self.state.absorbed[fit]))

    def _batched(self, chunk: Chunk, counts: np.ndarray, remembered: int, known: int) -> schedule.Pass:
        """One fit's pass in minibatches. It is empty if the exact sweep is asked for, or is quicker on a CPU."""
        empty = schedule.Pass(np.zeros(1, np.int64), 0 * counts, remembered, known)
        if self._settings.batch_size == 1:
            return empty
        shape = self.state.current.shape
        rows = int(counts.max())
        batched = schedule.Pass(self._schedule.bounds(remembered, rows), counts, remembered, known)
        if not self._may_sweep:
            return batched
        density = chunk.encoded.density(shape.sizes[0])
        return empty if cost.cpu_prefers_sweep(shape, rows, batched.steps, density) else batched

    def _start(self, epochs: int) -> State:
        def joined(name: str) -> Tensor:
            return torch.cat([getattr(view, name) for view in self._views])

        def copied() -> Stack:
            return Stack(shape, joined("mean"), joined("var"), joined("noise"))

        shape = self._views[0].shape
        current = copied()
        candidate = copied() if self._settings.average else current
        networks = len(current.mean)
        return State(
            current,
            candidate,
            copied() if self._validation else candidate,
            column_var=joined("column_var"),
            prior=joined("prior"),
            factors=joined("factors"),
            absorbed=torch.tensor([view.absorbed for view in self._views]),
            epochs_run=torch.zeros(len(self._views), dtype=torch.int64),
            steps=torch.zeros(epochs, len(self._views), dtype=torch.int64),
            skipped=current.mean.new_zeros(epochs, networks, dtype=torch.int64),
            noise_history=current.noise.new_zeros(epochs, networks, shape.noises),
            losses=current.noise.new_full((epochs, len(self._views)), torch.inf),
        )

    def _as_view(self, networks: slice, stack: Stack, like: View | None = None) -> View:
        tensors = {"mean": stack.mean, "var": stack.var, "noise": stack.noise}
        tensors |= {name: getattr(self.state, name) for name in _ADAPTED}
        is_all = networks == slice(None) or len(self._views) == 1
        own: dict[str, Any] = {name: tensor if is_all else tensor[networks].clone() for name, tensor in tensors.items()}
        return dataclasses.replace(like or self._views[0], **own)

    def _is_running(self, epoch: int) -> np.ndarray:
        return self.state.epochs_run.numpy() > epoch

    def _by_network(self, by_fit: np.ndarray) -> Tensor:
        return upload(torch.from_numpy(by_fit.repeat(self._members)[:, None]), self.state.column_var.device)

    def _keep_where_stopped(self, epoch: int, changed: Tensor, before: Tensor) -> None:
        if not (is_running := self._is_running(epoch)).all():
            _replace_where(self._by_network(~is_running), changed, before)

    @serial_torch()
    def _keep_if_best(self, epoch: int, loss: Tensor) -> None:
        state = self.state
        state.losses[epoch] = loss.nan_to_num(torch.inf, torch.inf)
        if not (is_running := self._is_running(epoch)).all():
            state.losses[epoch].masked_fill_(upload(torch.from_numpy(~is_running), loss.device), torch.inf)
        improved = stopping.is_worth_keeping(state.losses[epoch], state.losses.amin(0))[:, None].expand(
            -1, self._members
        )
        for best, candidate in zip(state.best[1:], state.candidate[1:], strict=True):
            _replace_where(improved.reshape(-1, 1), best, candidate)


def _replace_where(chosen: Tensor, kept: Tensor, other: Tensor) -> None:
    """For each network that is `chosen` (networks, 1)."""
    torch.where(chosen[..., None] if kept.ndim == 3 else chosen, other, kept, out=kept)
