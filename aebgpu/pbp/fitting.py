"""Seeing jobs through: checkpoints along the way, and what to do when the GPU's memory runs out."""

import contextlib
import sys
from collections.abc import Iterator

import torch

from aebgpu.pbp.checkpoint import Checkpoint
from aebgpu.pbp.feed import chunk_count
from aebgpu.pbp.ranks import Ranks
from aebgpu.pbp.training import Job, Result, Training


def run(jobs: list[Job], ranks: Ranks, verbose: bool, checkpoint: Checkpoint | None = None) -> list[Result]:
    """If memory runs out, go back to the start or the checkpoint and stream the rows, which gives the same result."""

    def train(resident: bool) -> list[Result]:
        training = checkpoint.resume(resident) if checkpoint else Training(jobs, ranks, resident)
        for done in training.epochs(verbose):
            if checkpoint:
                checkpoint.update(training, done)
        return training.results()

    try:
        if chunk_count(jobs[0].data) > 1 and not ranks.distributed:  # one rank cannot start again alone
            with contextlib.suppress(torch.OutOfMemoryError):
                return train(resident=True)
            _release_workspaces()
            return train(resident=False)
        return train(resident=True)
    finally:
        if not jobs[0].streaming:  # a stream's next call is about to need them
            _release_workspaces()


@contextlib.contextmanager
def memory_advice() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        _release_workspaces()
        raise torch.OutOfMemoryError(
            "The GPU has too little free memory for the networks and a chunk of rows. Free some, lower n_estimators, "
            "hidden_layer_sizes or batch_size, give fit_many fewer fits at a time, or pass device='cpu'."
        ) from error


def _release_workspaces() -> None:
    if kernels := sys.modules.get("aebgpu.kernels.triton.minibatch"):  # importing it would load Triton
        kernels.release_memory()
