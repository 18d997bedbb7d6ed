"""Seeing jobs through: checkpoints along the way, and what to do when memory runs out."""

import contextlib
import dataclasses
import sys
from collections.abc import Iterator

import torch

from aebgpu.pbp.training import stream
from aebgpu.pbp.training.checkpoint import Checkpoint
from aebgpu.pbp.training.feed import chunk_count
from aebgpu.pbp.training.finishing import finish
from aebgpu.pbp.training.loop import Job, Result, Training
from aebgpu.pbp.training.ranks import Ranks

_CURES = "lower n_estimators, hidden_layer_sizes or batch_size, or give fit_many fewer fits at a time"


def fit(jobs: list[Job], ranks: Ranks, verbose: bool, checkpoint: Checkpoint | None = None) -> list[Result]:
    """If memory runs out, go back to the start or the checkpoint and stream the rows, which gives the same result."""

    def train(resident: bool) -> list[Result]:
        training = checkpoint.resume(resident) if checkpoint else Training(jobs, ranks, resident)
        for done in training.epochs(verbose):
            if checkpoint and checkpoint.is_due(done) and training.goes_on().any():
                checkpoint.write(training, _finished(training, 0, ranks, thorough=False))
        results = [_finished(training, index, ranks, thorough=True) for index in range(len(jobs))]
        if checkpoint:
            checkpoint.write(training, results[0])
        return results

    try:
        if chunk_count(jobs[0].data, jobs[0].model) > 1 and not ranks.distributed:  # one rank cannot start again alone
            with contextlib.suppress(torch.OutOfMemoryError):
                return train(resident=True)
            _release_workspaces()
            return train(resident=False)
        return train(resident=True)
    finally:
        _release_workspaces()


def partial_fit(job: Job, ranks: Ranks) -> Result:
    """The views pass through the rows once: nothing is forgotten, averaged, left out or refined."""
    once = dataclasses.replace(
        job.settings,
        n_epochs=1,
        retention=1.0,
        average=False,
        relevance=False,
        validation_fraction=0.0,
        refine_prior=False,
    )
    model = stream.tested(job.model, job.data, job.settings, ranks)
    training = Training([job._replace(model=model, settings=once)], ranks, resident=False)
    list(training.epochs(verbose=False))
    result = training.result(0)
    return _merged(result._replace(model=stream.learnt(result.model, job.data, ranks)))


@contextlib.contextmanager
def memory_advice() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        _release_workspaces()
        raise torch.OutOfMemoryError(
            f"The GPU has too little free memory for the networks and a chunk of rows. Free some, {_CURES}, or pass "
            "device='cpu'."
        ) from error
    except RuntimeError as error:
        if "can't allocate memory" not in str(error):  # torch has no type for this on a CPU
            raise
        raise MemoryError(f"There is too little memory for the networks. Free some, {_CURES}.") from error


def _finished(training: Training, fit: int, ranks: Ranks, thorough: bool) -> Result:
    result = training.result(fit)
    with_head = training.jobs[fit].settings.head
    return _merged(result._replace(model=finish(result.model, training.feeds[fit], ranks, with_head, thorough)))


def _merged(result: Result) -> Result:
    """Only training needs the categories' tallies fold by fold."""
    columns = result.model.columns
    by_fold = {place: tallies.sum(0, keepdim=True) for place, tallies in columns.tallies.items() if len(tallies) > 1}
    return result._replace(model=dataclasses.replace(result.model, columns=columns.with_tallies(by_fold)))


def _release_workspaces() -> None:
    if kernels := sys.modules.get("aebgpu.kernels.triton.minibatch"):  # importing it would load Triton
        kernels.release_memory()
