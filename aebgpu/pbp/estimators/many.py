"""Several fits side by side."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, TypeVar

import torch
from sklearn.base import clone

from aebgpu.ops import devices
from aebgpu.pbp.estimators.base import Call, PBPEstimator
from aebgpu.pbp.modes import ordinary_tensors
from aebgpu.pbp.training import fitting, recipe
from aebgpu.pbp.training.feed import chunk_count
from aebgpu.pbp.training.loop import Job
from aebgpu.pbp.training.ranks import Ranks

Estimator = TypeVar("Estimator", bound=PBPEstimator)


@ordinary_tensors()
@fitting.memory_advice()
def fit_many(estimators: Estimator | Iterable[Estimator], datasets: Any) -> list[Estimator]:
    """Fit a clone of each estimator to its data set. Each gives the model that `fit` would.

    Fits whose networks have the same shapes and settings share every launch.

    Parameters
    ----------
    estimators : estimator or list of estimators
    datasets : tuple or list of tuples
        Each is `(X, y)`, `(X, y, sample_weight)` or `(X, y, sample_weight, groups)`. One estimator, or one data set,
        is repeated.

    Returns
    -------
    list of estimators

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from aebgpu import PBPRegressor, fit_many
    >>> seeds = [PBPRegressor.paper(random_state=seed) for seed in range(5)]
    >>> len(fit_many(seeds, load_diabetes(return_X_y=True)))
    5
    """
    estimators = list(estimators) if isinstance(estimators, Iterable) else [estimators]
    datasets = list(datasets)
    if datasets and not _is_dataset(datasets[0]):
        datasets = [datasets]
    count = len(datasets) if len(estimators) == 1 else len(estimators)
    if len(datasets) not in (1, count):
        raise ValueError(f"There are {len(estimators)} estimators and {len(datasets)} data sets. Give as many, or one.")

    alone = Ranks(distributed=False)
    models = [clone(estimators[index % len(estimators)]) for index in range(count)]
    groups: dict[Any, list[tuple[Estimator, Job]]] = defaultdict(list)
    for index, model in enumerate(models):
        job = _job(index, model, datasets[index % len(datasets)], alone)
        shapes = tuple(view.shape for view in job.model.ensemble.views)
        alike = job.settings, job.epochs, shapes, job.model.ensemble.members, job.model.device
        is_alone = chunk_count(job.data, job.model) > 1
        groups[index if is_alone else alike].append((model, job))

    for group in groups.values():
        jobs = [job for _, job in group]
        device = _shared_device(jobs, [model.device for model, _ in group])
        jobs = [job._replace(model=job.model.to(device)) for job in jobs]
        results = fitting.fit(jobs, alone, any(model.verbose for model, _ in group))
        for (model, _), result in zip(group, results, strict=True):
            model._finish(result)
    return models


def _job(index: int, estimator: Any, dataset: Any, alone: Ranks) -> Job:
    if not isinstance(estimator, PBPEstimator) or estimator.distributed or estimator.checkpoint is not None:
        raise ValueError(f"Estimator {index} must be a PBP estimator without distributed or checkpoint. Use fit.")
    if not _is_dataset(dataset):
        raise ValueError(f"Data set {index} must be (X, y), (X, y, sample_weight) or (X, y, sample_weight, groups).")
    try:
        return estimator._prepare(Call(*dataset), alone)
    except ValueError as error:
        raise ValueError(f"Fit {index}: {error}") from error


def _shared_device(jobs: list[Job], requests: list[Any]) -> torch.device:
    """Fits that are each quicker on a CPU may be quicker on a GPU together."""
    model, _, settings, epochs, _ = jobs[0]
    if model.device.type == "cuda" or any(request != "auto" for request in requests):
        return model.device
    networks = len(jobs) * model.ensemble.members
    rows = max(len(job.data) for job in jobs)
    shapes = [view.shape for view in model.ensemble.views]
    return devices.resolve_device("auto", work=recipe.work(settings, shapes, networks, rows, epochs))


def _is_dataset(value: Any) -> bool:
    """Whether it is a short tuple that starts with a table, as against a table itself or a list of such tuples."""
    if not isinstance(value, tuple | list) or len(value) not in (2, 3, 4):
        return False
    x = value[0]
    if hasattr(x, "shape"):
        return len(x.shape) != 1
    return isinstance(x, tuple | list) and bool(x) and hasattr(x[0], "__len__")
