"""The one training loop. Fits with equal shapes and settings share it, and every launch."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from tqdm.auto import tqdm

from aebgpu.pbp.model import Model
from aebgpu.pbp.threads import side_by_side
from aebgpu.pbp.training import stopping
from aebgpu.pbp.training.cohort import Cohort
from aebgpu.pbp.training.data import Data
from aebgpu.pbp.training.feed import Chunk, Feed
from aebgpu.pbp.training.ranks import Ranks
from aebgpu.pbp.training.settings import Settings

# Until the means fit roughly, the noise's outputs would explain their errors away.
_NOISE_WARMUP_EPOCHS = 12
_NOISE_WARMUP_ROWS = 1000


class Job(NamedTuple):
    model: Model
    data: Data
    settings: Settings
    epochs: int
    """At most, unless the settings give their number."""
    streaming: bool
    """The rows are new, and come once."""


class Result(NamedTuple):
    model: Model
    history: list[dict[str, Any]]
    best_epoch: int


class Training:
    """The views run side by side. An epoch waits for the device only if it has to decide whether a view stops."""

    def __init__(self, jobs: list[Job], ranks: Ranks, resident: bool) -> None:
        self.jobs = jobs
        self._ranks = ranks
        model, _, settings, epochs, streaming = jobs[0]
        self.feeds = [Feed(job.data, job.model, settings.validation_fraction, ranks, resident) for job in jobs]
        models = [job.model for job in jobs]
        views = [index for index, share in enumerate(model.ensemble.shares) if share or not streaming]
        self.cohorts = {index: Cohort(models, index, self.feeds, settings, epochs, ranks) for index in views}

    @property
    def done(self) -> int:
        return int(self._epochs_run().max())

    def epochs(self, verbose: bool) -> Iterator[int]:
        """Run the epochs that are left, yielding how many are done after each."""
        epochs: Any = range(self.done, self.jobs[0].epochs)
        if showing := verbose and self._ranks.is_first:
            epochs = tqdm(epochs, initial=epochs.start, total=epochs.stop, unit="epoch")
        for epoch in epochs:
            goes_on = self.goes_on()
            if not goes_on.any():
                break
            running = []
            for cohort, fits in zip(self.cohorts.values(), goes_on, strict=True):
                cohort.state.epochs_run.numpy()[:] += fits
                running += [cohort] * bool(fits.any())
            self._run_epoch(epoch, running)
            if showing:
                epochs.set_postfix(skipped=sum(int(each.state.skipped[epoch].sum()) for each in running), refresh=False)
            yield epoch + 1

    def goes_on(self) -> np.ndarray:
        """(views, fits): whether each has another epoch."""
        _, _, settings, epochs, _ = self.jobs[0]
        done = self.done
        is_running = (self._epochs_run() == done) & (done < epochs)
        if settings.n_epochs or not done or not stopping.is_checked(done - 1, epochs):
            return is_running
        losses = torch.stack([cohort.state.losses[:done] for cohort in self.cohorts.values()]).cpu().numpy()
        is_validated = np.array([len(feed.held_out) > 0 for feed in self.feeds])
        return is_running & ~(stopping.should_stop(losses) & is_validated)

    def result(self, fit: int) -> Result:
        """With the views' best networks, which are not yet weighted or calibrated."""
        model = self.jobs[fit].model
        views = list(model.ensemble.views)
        for index, cohort in self.cohorts.items():
            views[index] = view = cohort.view(fit)
            if not (view.mean.sum() + view.var.sum() + view.noise.sum()).isfinite():
                raise FloatingPointError(
                    "Training reached values that are not finite. Check X, y and sample_weight for wild values."
                )
        history = self._history(fit)
        scored = [entry for entry in reversed(history) if entry["validation_loss"] is not None]
        best = min(scored, key=lambda entry: entry["validation_loss"], default=history[-1])
        ensemble = dataclasses.replace(model.ensemble, views=tuple(views))
        return Result(dataclasses.replace(model, ensemble=ensemble, turns=history[-1]["epoch"]), history, best["epoch"])

    def _epochs_run(self) -> np.ndarray:
        return np.stack([cohort.state.epochs_run.numpy() for cohort in self.cohorts.values()])

    def _run_epoch(self, epoch: int, cohorts: list[Cohort]) -> None:
        model, _, settings, epochs, streaming = self.jobs[0]
        turn = model.turns + epoch
        if streaming:
            noise_learns = model.mass.rows >= _NOISE_WARMUP_ROWS
        else:  # a view that may stop early needs its noise sooner
            noise_learns = turn >= min(
                _NOISE_WARMUP_EPOCHS if settings.n_epochs else _NOISE_WARMUP_EPOCHS / 2, 0.3 * epochs
            )
        last = self.feeds[0].chunk_count - 1

        def work(cohort: Cohort, position: int, chunks: list[Chunk]) -> None:
            if position == 0:
                cohort.begin(epoch, noise_learns)
            cohort.absorb(epoch, chunks)
            if last:
                cohort.release_rows()
            if position == last:
                cohort.end(epoch)

        for position, chunks in enumerate(zip(*(feed.chunks(turn) for feed in self.feeds), strict=True)):
            tasks = [functools.partial(work, cohort, position, list(chunks)) for cohort in cohorts]
            side_by_side(tasks, model.device, in_turn=self._ranks.distributed or streaming)

    def _history(self, fit: int) -> list[dict[str, Any]]:
        """Over the views that were still running: the most steps, the updates skipped, the lowest noise and loss."""
        model = self.jobs[fit].model
        own = slice(fit * model.ensemble.members, (fit + 1) * model.ensemble.members)
        states = [cohort.state for cohort in self.cohorts.values()]
        epochs_run = self._epochs_run()[:, fit]
        steps = torch.stack([state.steps[:, fit] for state in states]).amax(0).tolist()
        skipped = torch.stack([state.skipped[:, own] for state in states]).cpu().numpy().sum((0, 2))
        noises = torch.stack([state.noise_history[:, own] for state in states]).cpu().numpy().mean(2)
        losses = torch.stack([state.losses[:, fit] for state in states]).cpu().numpy().min(0)
        noises[np.arange(len(losses)) >= epochs_run[:, None]] = np.inf
        noise_stds = model.likelihood.noise_std(noises.min(0))
        is_validated = len(self.feeds[fit].held_out) > 0
        return [
            {
                "epoch": model.turns + epoch + 1,
                "steps": steps[epoch],
                "skipped_updates": int(skipped[epoch]),
                "noise_std": noise_stds[epoch].tolist(),
                "validation_loss": float(losses[epoch]) if is_validated and losses[epoch] < np.inf else None,
            }
            for epoch in range(epochs_run.max())
        ]
