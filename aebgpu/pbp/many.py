"""Several fits side by side."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, TypeVar

from sklearn.base import clone

from aebgpu.pbp import fitting
from aebgpu.pbp.estimator import PBPEstimator
from aebgpu.pbp.feed import chunk_count
from aebgpu.pbp.modes import ordinary_tensors
from aebgpu.pbp.ranks import Ranks
from aebgpu.pbp.training import Job

Estimator = TypeVar("Estimator", bound=PBPEstimator)


@ordinary_tensors()
@fitting.memory_advice()
def fit_many(estimators: Estimator | Iterable[Estimator], datasets: Any) -> list[Estimator]:
    """Fit a clone of each estimator to its data set, `(X, y)` or `(X, y, sample_weight)`; one of either is repeated.

    Fits that differ only in their seeds and rows share every launch. Each gives the model that `fit` would.
    """
    estimators = [estimators] if not isinstance(estimators, Iterable) else list(estimators)
    datasets = list(datasets)
    if datasets and not _is_dataset(datasets[0]):
        datasets = [datasets]
    count = len(datasets) if len(estimators) == 1 else len(estimators)
    if len(datasets) not in (1, count):
        raise ValueError(f"There are {len(estimators)} estimators and {len(datasets)} data sets. Give as many, or one.")

    models, alone = [], Ranks(distributed=False)
    groups: dict[Any, list[tuple[Estimator, Job]]] = defaultdict(list)
    for index in range(count):
        estimator, dataset = estimators[index % len(estimators)], datasets[index % len(datasets)]
        if not isinstance(estimator, PBPEstimator) or estimator.distributed or estimator.checkpoint is not None:
            raise ValueError(f"Estimator {index} must be a PBP estimator without distributed or checkpoint. Use fit.")
        if not _is_dataset(dataset):
            raise ValueError(f"Data set {index} must be (X, y) or (X, y, sample_weight).")
        models.append(model := clone(estimator))
        try:
            job = model._prepare(*(*dataset, None)[:3], streaming=False, ranks=alone)
        except ValueError as error:
            raise ValueError(f"Fit {index}: {error}") from error
        alike = job.settings, job.posterior.shape, job.posterior.mean.device
        groups[alike if chunk_count(job.data) == 1 else index].append((model, job))

    for group in groups.values():
        results = fitting.run([job for _, job in group], alone, any(model.verbose for model, _ in group))
        for (model, _), result in zip(group, results, strict=True):
            model._finish(result)
    return models


def _is_dataset(value: Any) -> bool:
    """Whether it is a pair or triple that starts with a table, as against a table itself or a list of such pairs."""
    if not isinstance(value, tuple | list) or len(value) not in (2, 3):
        return False
    x = value[0]
    return (hasattr(x, "shape") and len(x.shape) != 1) or (
        isinstance(x, tuple | list) and bool(x) and hasattr(x[0], "__len__")
    )
