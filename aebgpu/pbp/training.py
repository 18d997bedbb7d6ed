"""The one training loop. Fits of one shape and equal settings share it, and every launch."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from aebgpu.kernels.stack import Stack, Visits, upload
from aebgpu.ops.pbp.minibatch import minibatch
from aebgpu.ops.pbp.refine import refine
from aebgpu.ops.pbp.sweep import sweep
from aebgpu.pbp.calibration import calibrate
from aebgpu.pbp.data import Data
from aebgpu.pbp.feed import Feed
from aebgpu.pbp.posterior import GAMMA_START, Posterior, base_noise, log_noise_weights, prior_precision
from aebgpu.pbp.ranks import Ranks
from aebgpu.pbp.schedule import step_bounds
from aebgpu.pbp.settings import Settings
from aebgpu.pbp.validation import Validation

_LEAST_MEMORY = 400  # rows' worth of precision that forgetting leaves, so that small sets settle
_LEAST_NOISE = 1e-8  # of the target's variance: float32 resolves no less
_AVERAGE_POWER = 7  # epoch t counts as t to this power, which averages about the last quarter
_NOISE_WARMUP_EPOCHS, _NOISE_WARMUP_ROWS = 12, 1000
_WIDEST_PRIOR = 2  # times prior_var
_FROZEN_VAR = 1e-20


class Job(NamedTuple):
    posterior: Posterior
    data: Data
    settings: Settings
    streaming: bool
    """The rows are new, and come once."""


class Result(NamedTuple):
    posterior: Posterior
    history: list[dict[str, Any]]
    best_epoch: int


class Training:
    """Nothing in an epoch waits for the device. All that changes is in `state`, which is what a checkpoint holds."""

    def __init__(self, jobs: list[Job], ranks: Ranks, resident: bool) -> None:
        self._jobs, self._ranks = jobs, ranks
        self._settings, self._shape = settings, shape = jobs[0].settings, jobs[0].posterior.shape
        self._feeds = [Feed(job.data, job.posterior, settings.validation_fraction, ranks, resident) for job in jobs]
        held_out = [rows for feed in self._feeds for rows in feed.held_out]
        self._validation = Validation(held_out, len(jobs)) if any(rows.count for rows in held_out) else None
        self._visits = Visits([])

        def stacked(name: str) -> Tensor:
            return torch.cat([getattr(job.posterior, name) for job in jobs])

        weights, noise = torch.stack([stacked("mean"), stacked("var")]), stacked("noise")
        self.state = {
            "weights": weights,
            "noise": noise,
            "prior": stacked("prior"),
            "factors": stacked("factors"),
            "epoch": torch.tensor(0),
            "absorbed": torch.tensor([job.posterior.absorbed for job in jobs]),
            "skipped": torch.zeros(settings.n_epochs, len(noise), dtype=torch.int64, device=noise.device),
            "noise_history": noise.new_zeros(settings.n_epochs, len(noise), shape.noises),
            "losses": noise.new_full((settings.n_epochs, len(jobs)), torch.inf),
        }
        self._candidate = "average_" if settings.average else ""
        self._kept = "best_" if self._validation else self._candidate
        for prefix in {self._candidate, self._kept} - {""}:
            self.state |= {f"{prefix}weights": weights.clone(), f"{prefix}noise": noise.clone()}
        rows = np.array([feed.rows for feed in self._feeds])
        self._retentions = np.maximum(settings.retention, _LEAST_MEMORY / (_LEAST_MEMORY + rows))
        by_network = torch.from_numpy(self._retentions.repeat(settings.n_estimators)[:, None]).float()
        self._weight_retentions = upload(by_network, noise.device)

    def epochs(self, verbose: bool) -> Iterator[int]:
        """Run the epochs that are left, yielding how many are done after each."""
        settings, state = self._settings, self.state
        epochs: Any = range(int(state["epoch"]), settings.n_epochs)
        if showing := verbose and self._ranks.is_first:
            epochs = tqdm(epochs, initial=epochs.start, total=epochs.stop, unit="epoch")
        for epoch in epochs:
            if settings.retention < 1:
                self._forget()
            self._absorb(epoch)
            if settings.refine_prior:
                # A far wider prior revives idle weights, and only the exact sweep is quick enough to tame them again.
                least_precision = 0.0 if settings.batch_size == 1 else 1 / (_WIDEST_PRIOR * settings.prior_var)
                stack = self._stack()
                refine(stack.mean, stack.var, state["prior"], state["factors"], least_precision)
            state["noise_history"][epoch] = base_noise(state["noise"])
            if settings.average:
                for name in ("weights", "noise"):
                    state[f"average_{name}"].lerp_(state[name], (_AVERAGE_POWER + 1) / (_AVERAGE_POWER + 1 + epoch))
            if self._validation and (epoch % 2 or epoch in (0, settings.n_epochs - 1)):
                self._keep_if_best(self._validation, epoch)
            state["epoch"].fill_(epoch + 1)
            if showing:
                epochs.set_postfix(skipped=int(state["skipped"][epoch].sum()), refresh=False)
            yield epoch + 1

    def results(self) -> list[Result]:
        state, members, done = self.state, self._settings.n_estimators, int(self.state["epoch"])
        stack = self._stack(self._kept)
        if not (stack.mean.sum() + stack.var.sum() + stack.noise.sum()).isfinite():
            raise FloatingPointError(
                "Training reached values that are not finite. Check X, y and sample_weight for wild values."
            )
        skipped, noises, losses = (state[name][:done].cpu().numpy() for name in ("skipped", "noise_history", "losses"))
        results = []
        for index, (job, feed) in enumerate(zip(self._jobs, self._feeds, strict=True)):
            own = slice(index * members, (index + 1) * members)
            posterior = dataclasses.replace(
                job.posterior,
                mean=stack.mean[own].clone(),
                var=stack.var[own].clone(),
                noise=stack.noise[own].clone(),
                prior=state["prior"][own].clone(),
                factors=state["factors"][own].clone(),
                turns=job.posterior.turns + done,
                absorbed=int(state["absorbed"][index]),
            )
            noise_stds = np.sqrt(noises[:, own].mean(1)) * posterior.scaling.y_scale.cpu().numpy()
            columns = skipped[:, own].sum(1).tolist(), noise_stds.tolist(), losses[:, index].tolist()
            validated = len(feed.held_out[0].x) > 0
            history = [
                {
                    "epoch": job.posterior.turns + epoch,
                    "skipped_updates": count,
                    "noise_std": noise_std,
                    "validation_loss": loss if validated and loss < np.inf else None,
                }
                for epoch, (count, noise_std, loss) in enumerate(zip(*columns, strict=True), 1)
            ]
            best_epoch = posterior.turns - int(losses[::-1, index].argmin())
            results.append(Result(calibrate(posterior, feed.held_out), history, best_epoch))
        return results

    def _stack(self, prefix: str = "") -> Stack:
        mean, var = self.state[f"{prefix}weights"]
        return Stack(self._shape, mean, var, self.state[f"{prefix}noise"])

    def _forget(self) -> None:
        """Move the precisions part of the way back to the prior's, and keep the means."""
        var, noise = self.state["weights"][1], self.state["noise"]
        prior = prior_precision(self.state["factors"], self._settings)
        var.reciprocal_().sub_(prior).mul_(self._weight_retentions).add_(prior).reciprocal_()
        variance, (a, b) = base_noise(noise).clamp_(min=_LEAST_NOISE), noise.unbind(-1)
        a.sub_(GAMMA_START).mul_(self._settings.retention).add_(GAMMA_START)
        torch.mul(a - 1, variance, out=b)
        absorbed = self.state["absorbed"].numpy()
        absorbed[:] = (absorbed * self._retentions).round()

    def _absorb(self, epoch: int) -> None:
        stack, first = self._stack(), self._jobs[0]
        turn = first.posterior.turns + epoch
        # Until the means fit roughly, the noise's outputs would explain their errors away.
        if first.streaming:
            warming = first.posterior.seen.rows < _NOISE_WARMUP_ROWS
        else:
            warming = turn < min(_NOISE_WARMUP_EPOCHS, 0.3 * self._settings.n_epochs)
        frozen = log_noise_weights(self._shape, stack.var)
        thawed = frozen.clone() if warming and frozen.numel() else None
        if thawed is not None:
            frozen.fill_(_FROZEN_VAR)
        for chunks in zip(*(feed.chunks(turn) for feed in self._feeds), strict=True):
            rows, totals = [each for chunk, _ in chunks for each in chunk], np.array([total for _, total in chunks])
            if not self._visits.rows or any(a.x is not b.x for a, b in zip(rows, self._visits.rows, strict=True)):
                self._visits = Visits(rows)
            bounds = self._bounds([each.count for each in rows], totals)
            if bounds[:, 0].any():
                sweep(stack, self._visits, turn, torch.from_numpy(bounds[:, 0].copy()), self.state["skipped"][epoch])
            minibatch(stack, self._visits, turn, torch.from_numpy(bounds), self._ranks.combine)
            self.state["absorbed"].numpy()[:] += totals.max(1)
        if thawed is not None:
            frozen.copy_(thawed)

    def _bounds(self, counts: list[int], totals: np.ndarray) -> np.ndarray:
        """Each network's steps. A rank takes the share of every step that it has of the rows."""
        batch_size, sweeping = self._settings.batch_size, not self._ranks.distributed
        plans = [
            step_bounds(self._shape, job.posterior.scaling.coupling, batch_size, absorbed, total, sweeping)
            for job, absorbed, total in zip(
                self._jobs, self.state["absorbed"].tolist(), totals.max(1).tolist(), strict=True
            )
        ]
        bounds = np.empty((*totals.shape, max(map(len, plans))), np.int64)
        for fit, plan in zip(bounds, plans, strict=True):
            fit[:, : len(plan)], fit[:, len(plan) :] = plan, plan[-1]
        bounds = np.minimum(bounds, totals[..., None]).reshape(len(counts), -1)
        return bounds * np.array(counts)[:, None] // np.maximum(totals.reshape(-1, 1), 1)

    def _keep_if_best(self, validation: Validation, epoch: int) -> None:
        state = self.state
        state["losses"][epoch] = loss = validation.loss(self._stack(self._candidate)).nan_to_num(torch.inf, torch.inf)
        best = (loss <= state["losses"].amin(0))[:, None].expand(-1, self._settings.n_estimators).reshape(-1, 1)
        for name, chosen in (("weights", best), ("noise", best[..., None])):
            torch.where(chosen, state[self._candidate + name], state[f"best_{name}"], out=state[f"best_{name}"])
