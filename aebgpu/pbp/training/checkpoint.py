"""A model file that also holds the state of its training, from which the same fit goes on."""

import dataclasses
import json
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from aebgpu.pbp import storage
from aebgpu.pbp.training.loop import Job, Result, Training
from aebgpu.pbp.training.ranks import Ranks
from aebgpu.pbp.training.settings import Settings


class Checkpoint:
    """`describe` gives the estimator's part of the file.

    A fit is the same if it has the same data and start, and agrees on the `parameters` that either one has `chosen`.
    Where both leave a default, that of the version which began the fit holds.
    """

    def __init__(
        self,
        path: storage.FilePath,
        every: int,
        job: Job,
        parameters: dict[str, Any],
        chosen: list[str],
        ranks: Ranks,
        describe: Callable[[Result], dict[str, Any]],
    ) -> None:
        self._path = path
        self._every = every
        self._job = job
        self._ranks = ranks
        self._describe = describe
        model = job.model
        units = job.data.units
        facts = {
            "data": ranks.gather(job.data.digest()),
            "groups": ranks.gather(0 if units is None else zlib.crc32(units.data)),
            "earlier epochs": model.turns,
            "earlier weights": zlib.crc32(model.ensemble.views[0].mean.cpu().numpy().data) if model.turns else None,
        }
        self._fit: dict[str, Any] = json.loads(
            storage.as_json({"facts": facts, "parameters": parameters, "chosen": chosen})
        )

    def is_due(self, done: int) -> bool:
        return done % self._every == 0

    def resume(self, resident: bool) -> Training:
        job = self._job
        ranks = self._ranks
        saved = ranks.gather_from(lambda: self._find() if ranks.is_first else None)[0]
        if saved is None:
            return Training([job], ranks, resident)
        self._fit = saved.description["fit"]
        model = dataclasses.replace(saved.model.to(job.model.device), columns=job.model.columns, turns=job.model.turns)
        settings = Settings.of(self._fit["parameters"])
        training = Training([Job(model, job.data, settings, len(saved.training["0.losses"]), False)], ranks, resident)
        for name, tensor in _tensors(training).items():
            tensor.copy_(saved.training[name])
        return training

    def write(self, training: Training, result: Result) -> None:
        fit = self._fit | {"finished": not training.goes_on().any()}
        contents = storage.Contents(result.model, self._describe(result) | {"fit": fit}, _tensors(training))
        self._ranks.attempt(lambda: storage.write(self._path, contents) if self._ranks.is_first else None)

    def _find(self) -> storage.Contents | None:
        """The checkpoint of this very fit. That of a finished one may be replaced; nothing else may."""
        if not (folder := Path(self._path).parent).is_dir():
            raise FileNotFoundError(f"Cannot write the checkpoint {self._path}: there is no folder {folder}.")
        if not Path(self._path).exists():
            return None
        saved = storage.read(self._path)
        fit = saved.description.get("fit")
        if fit is None:
            raise ValueError(f"{self._path} is a saved model, not a checkpoint. Give checkpoint another path.")
        ours = self._fit
        differences = [name for name, value in fit["facts"].items() if ours["facts"][name] != value]
        chosen = dict.fromkeys([*fit["chosen"], *ours["chosen"]])
        differences += [name for name in chosen if fit["parameters"].get(name) != ours["parameters"].get(name)]
        if saved.model.likelihood.kind != self._job.model.likelihood.kind:
            differences.append("likelihood")
        if differences and not fit["finished"]:
            raise ValueError(
                f"{self._path} is the checkpoint of an unfinished fit with other {', '.join(differences)}. "
                "Restore them to resume it, or delete it, or give checkpoint another path."
            )
        return None if differences else saved


def _tensors(training: Training) -> dict[str, Any]:
    by_view = {index: cohort.state.tensors() for index, cohort in training.cohorts.items()}
    return {f"{index}.{name}": tensor for index, tensors in by_view.items() for name, tensor in tensors.items()}
