"""A model file that also holds the state of its training, from which the same fit goes on."""

import dataclasses
import json
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypedDict

from torch import Tensor

from aebgpu.pbp import storage
from aebgpu.pbp.training.loop import Job, Result, Training
from aebgpu.pbp.training.ranks import Ranks
from aebgpu.pbp.training.settings import Settings


class Identity(TypedDict):
    """Two fits are the same if they have the same facts, and agree on the parameters that either one has chosen.

    Where both leave a default, that of the version which began the fit holds.
    """

    facts: dict[str, Any]
    parameters: dict[str, Any]
    chosen: list[str]


def identity(job: Job, parameters: dict[str, Any], defaults: dict[str, Any], ranks: Ranks) -> Identity:
    """With the first rank's parameters, and as it would come back from a file."""
    model = job.model
    units = job.data.units
    first_weights = model.ensemble.views[0].mean
    facts = {
        "data": ranks.gather_from(job.data.digest),
        "groups": ranks.gather(0 if units is None else zlib.crc32(units.data)),
        "kinds of column": zlib.crc32(str(model.columns.levels).encode()),
        "targets": {name: value for name, value in model.likelihood.state().items() if not isinstance(value, Tensor)},
        "earlier epochs": model.turns,
        "earlier weights": zlib.crc32(first_weights.cpu().numpy().data) if model.turns else None,
    }
    facts, parameters, defaults = json.loads(storage.as_json([facts, ranks.gather(parameters)[0], defaults]))
    chosen = [name for name, value in parameters.items() if value != defaults.get(name)]
    return Identity(facts=facts, parameters=parameters, chosen=chosen)


@dataclasses.dataclass
class Checkpoint:
    path: storage.FilePath
    every: int
    """So many epochs."""
    job: Job
    identity: Identity
    ranks: Ranks
    describe: Callable[[Result], dict[str, Any]]
    """Gives the estimator's part of the file."""

    def is_due(self, done: int) -> bool:
        return done % self.every == 0

    def resume(self, resident: bool) -> Training:
        """From the file if it is of this fit, and otherwise from the start."""
        job = self.job
        saved = self.ranks.gather_from(lambda: self._find() if self.ranks.is_first else None)[0]
        if saved is None:
            return Training([job], self.ranks, resident)
        self.identity = saved.description["fit"]
        model = dataclasses.replace(saved.model.to(job.model.device), columns=job.model.columns, turns=job.model.turns)
        settings = Settings.of(self.identity["parameters"])
        epochs = len(saved.training["0.losses"])
        training = Training([job._replace(model=model, settings=settings, epochs=epochs)], self.ranks, resident)
        for name, tensor in _tensors(training).items():
            if name in saved.training or not name.endswith(".steps"):  # 0.2.0 did not count them
                tensor.copy_(saved.training[name])
        return training

    def write(self, training: Training, result: Result) -> None:
        fit = {**self.identity, "finished": not training.goes_on().any()}
        contents = storage.Contents(result.model, self.describe(result) | {"fit": fit}, _tensors(training))
        self.ranks.attempt(lambda: storage.write(self.path, contents) if self.ranks.is_first else None)

    def _find(self) -> storage.Contents | None:
        """The checkpoint of this very fit. That of a finished one may be replaced; nothing else may."""
        path = Path(self.path)
        if not path.parent.is_dir():
            raise FileNotFoundError(f"Cannot write the checkpoint {path}: there is no folder {path.parent}.")
        if not path.exists():
            return None
        saved = storage.read(path)
        fit = saved.description.get("fit")
        if fit is None:
            raise ValueError(f"{path} is a saved model, not a checkpoint. Give checkpoint another path.")
        differences = _differences(self.identity, fit)
        if saved.model.likelihood.kind != self.job.model.likelihood.kind:
            differences.append("likelihood")
        if differences and not fit["finished"]:
            raise ValueError(
                f"{path} is the checkpoint of an unfinished fit with other {', '.join(differences)}. "
                "Restore them to resume it, or delete it, or give checkpoint another path."
            )
        return None if differences else saved


def _differences(ours: Identity, saved: Identity) -> list[str]:
    """An earlier version may have saved fewer facts."""
    chosen = dict.fromkeys([*saved["chosen"], *ours["chosen"]])
    facts = [name for name, value in saved["facts"].items() if ours["facts"].get(name) != value]
    return facts + [name for name in chosen if saved["parameters"].get(name) != ours["parameters"].get(name)]


def _tensors(training: Training) -> dict[str, Tensor]:
    by_view = {index: cohort.state.tensors() for index, cohort in training.cohorts.items()}
    return {f"{index}.{name}": tensor for index, tensors in by_view.items() for name, tensor in tensors.items()}
