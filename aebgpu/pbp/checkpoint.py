"""A model file that also holds the state of its training, from which the same fit goes on."""

import dataclasses
import json
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from aebgpu.pbp import storage
from aebgpu.pbp.ranks import Ranks
from aebgpu.pbp.training import Job, Result, Training


class Checkpoint:
    """`describe` gives the estimator's part of the file. With `any_seed`, the seed of a saved fit is taken over."""

    def __init__(
        self,
        path: storage.FilePath,
        every: int,
        job: Job,
        any_seed: bool,
        ranks: Ranks,
        describe: Callable[[Result], dict[str, Any]],
    ) -> None:
        self._path, self._every, self._job, self._ranks, self._describe = path, every, job, ranks, describe
        posterior = job.posterior
        facts = {
            **dataclasses.asdict(job.settings),
            "shape": posterior.shape,
            "data": ranks.gather(job.data.digest()),
            "random_state": None if any_seed else posterior.seed,
            "earlier epochs": posterior.turns,
        }
        if posterior.turns:
            facts["earlier weights"] = zlib.crc32(posterior.mean.cpu().numpy().data)
        self._facts: dict[str, Any] = json.loads(json.dumps(facts))

    def resume(self, resident: bool) -> Training:
        job, ranks = self._job, self._ranks
        saved = ranks.gather(ranks.attempt(lambda: self._find() if ranks.is_first else None))[0]
        if saved is None:
            return Training([job], ranks, resident)
        job = job._replace(posterior=dataclasses.replace(job.posterior, seed=saved.posterior.seed))
        training = Training([job], ranks, resident)
        for name, value in training.state.items():
            value.copy_(saved.training[name])
        return training

    def update(self, training: Training, done: int) -> None:
        """Write the file, if that is due after `done` epochs."""
        if done % self._every == 0 or done == self._job.settings.n_epochs:
            (result,) = training.results()
            contents = storage.Contents(result.posterior, self._describe(result) | {"fit": self._facts}, training.state)
            self._ranks.attempt(lambda: storage.write(self._path, contents) if self._ranks.is_first else None)

    def _find(self) -> storage.Contents | None:
        """The checkpoint of this very fit. That of a finished one may be replaced; nothing else may."""
        if not (folder := Path(self._path).parent).is_dir():
            raise FileNotFoundError(f"Cannot write the checkpoint {self._path}: there is no folder {folder}.")
        if not Path(self._path).exists():
            return None
        saved = storage.read(self._path)
        facts = saved.description.get("fit")
        if facts is None:
            raise ValueError(f"{self._path} is a saved model, not a checkpoint. Give checkpoint another path.")
        differences = [name for name, value in self._facts.items() if facts.get(name) != value]
        if differences and saved.training["epoch"] < facts["n_epochs"]:
            raise ValueError(
                f"{self._path} is the checkpoint of an unfinished fit with other {', '.join(differences)}. "
                "Restore them to resume it, or delete it, or give checkpoint another path."
            )
        return None if differences else saved
