"""A model file that also holds the state of its training, from which the same fit goes on."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from aebgpu.pbp import storage
from aebgpu.pbp.ranks import Ranks
from aebgpu.pbp.training import Job, Result, Training


class Checkpoint:
    def __init__(self, path: storage.FilePath, job: Job, any_seed: bool, ranks: Ranks) -> None:
        self._path, self._ranks, posterior = path, ranks, job.posterior
        facts = {
            **dataclasses.asdict(job.settings),
            "shape": posterior.shape,
            "data": ranks.gather(job.data.digest()),
            "random_state": None if any_seed else posterior.seed,
            "earlier epochs": posterior.turns,
        }
        self._facts: dict[str, Any] = json.loads(json.dumps(facts))
        saved = ranks.gather(ranks.attempt(lambda: self._find() if ranks.is_first else None))[0]
        if saved:
            job = job._replace(posterior=dataclasses.replace(posterior, seed=saved.posterior.seed))
        self.training = Training([job], ranks)
        for name, value in self.training.state.items() if saved else ():
            value.copy_(saved.training[name])

    def write(self, result: Result, description: dict[str, Any]) -> None:
        contents = storage.Contents(result.posterior, description | {"fit": self._facts}, self.training.state)
        self._ranks.attempt(lambda: storage.write(self._path, contents) if self._ranks.is_first else None)

    def _find(self) -> storage.Contents | None:
        """The checkpoint of this very fit. That of a finished one may be replaced; nothing else may."""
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
