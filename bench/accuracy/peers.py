"""aebgpu, and what a user would otherwise pick for a table: each fits a problem and scores its test rows."""

import functools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.special import ndtri

from aebgpu import PBPRegressor
from aebgpu.cli.metrics import classification_scores
from bench.problems import Problem
from bench.timing import seconds_once

Scores = dict[str, float]
LEVELS = (np.arange(20) + 0.5) / 20
"""Of the quantiles from which every method's CRPS is taken."""
_CPU = torch.device("cpu")


def aebgpu(problem: Problem, seed: int, device: torch.device, **settings: Any) -> Scores:
    model = problem.estimator(device=device, random_state=seed, **settings)
    seconds = seconds_once(lambda: model.fit(problem.X, problem.y), device)
    scores = {"seconds": seconds, "error": error(model, problem), "megabytes": _file_megabytes(model)}
    if isinstance(model, PBPRegressor):
        distribution = model.predict_distribution(problem.X_test)
        scores |= _of_quantiles(distribution.quantile(LEVELS), distribution.interval(), problem.y_test)
        scores["total"] = float(model.predict(problem.X).sum(dtype=float) / problem.y.sum(dtype=float))
    return scores


def catboost(problem: Problem, seed: int) -> Scores:
    problem = _for_peers(problem)
    return _fit_and_score(_catboost(problem, seed), problem)


def catboost_with_uncertainty(problem: Problem, seed: int) -> Scores:
    """It stops by the held-out RMSE. By its own loss, one outlier can stop it at the first tree."""
    problem = _for_peers(problem)
    X = problem.X
    y = problem.y
    model = _catboost(problem, seed, loss_function="RMSEWithUncertainty", eval_metric="RMSE", early_stopping_rounds=50)
    is_held = np.random.default_rng(seed).permutation(len(y)) < len(y) // 8
    model.fit(X[~is_held], y[~is_held], eval_set=(X[is_held], y[is_held]))
    mean, variance = model.predict(problem.X_test).T

    def quantiles(levels: Any) -> np.ndarray:
        return mean + ndtri(levels)[:, None] * np.sqrt(variance)

    return _of_quantiles(quantiles(LEVELS), quantiles([0.05, 0.95]), problem.y_test)


def lightgbm(problem: Problem, seed: int) -> Scores:
    from lightgbm import LGBMClassifier, LGBMRegressor

    kind = LGBMRegressor if problem.is_regression else LGBMClassifier
    return _fit_and_score(kind(random_state=seed, n_jobs=torch.get_num_threads(), verbose=-1), _for_peers(problem))


def realmlp(problem: Problem, seed: int) -> Scores:
    try:
        from pytabkit import RealMLP_TD_Classifier, RealMLP_TD_Regressor
    except ImportError as error:
        raise ImportError("RealMLP needs its library. Run `pip install pytabkit`.") from error

    problem = _for_peers(problem)
    medians = problem.X.median(numeric_only=True).fillna(0)  # it refuses gaps in numbers
    filled = problem._replace(X=problem.X.fillna(medians), X_test=problem.X_test.fillna(medians))
    kind = RealMLP_TD_Regressor if problem.is_regression else RealMLP_TD_Classifier
    return _fit_and_score(kind(device="cpu", random_state=seed, n_threads=torch.get_num_threads()), filled)


OPTIONAL: dict[str, Callable[[Problem, int], Scores]] = {"LightGBM": lightgbm, "RealMLP": realmlp}


def _catboost(problem: Problem, seed: int, **settings: Any) -> Any:
    from catboost import CatBoostClassifier, CatBoostRegressor

    kind = CatBoostRegressor if problem.is_regression else CatBoostClassifier
    quiet = functools.partial(kind, verbose=False, allow_writing_files=False)
    categories = problem.X.select_dtypes("category").columns.tolist()
    return quiet(cat_features=categories, random_seed=seed, thread_count=torch.get_num_threads(), **settings)


def _for_peers(problem: Problem) -> Problem:
    """Numbers and categories alone, under plain names: LightGBM refuses punctuation."""
    rows = pd.concat([problem.X, problem.X_test], ignore_index=True)
    plain = pd.DataFrame({f"x{position}": _plain(rows[name]) for position, name in enumerate(rows)})
    return problem._replace(X=plain[: len(problem.y)], X_test=plain[len(problem.y) :])


def _plain(values: pd.Series) -> pd.Series:
    if values.dtype.kind in "mM":
        return (values - values.min()) / pd.Timedelta(days=1)
    if pd.api.types.is_numeric_dtype(values):
        return values.astype(float)
    return values.astype("string").fillna("").astype(object).astype("category")


def _fit_and_score(model: Any, problem: Problem) -> Scores:
    seconds = seconds_once(lambda: model.fit(problem.X, problem.y), _CPU)
    return {"seconds": seconds, "error": error(model, problem)}


def error(model: Any, problem: Problem) -> float:
    """The test RMSE or log-loss."""
    if problem.is_regression:
        return float(np.sqrt(np.mean((model.predict(problem.X_test) - problem.y_test) ** 2, dtype=float)))
    positions = pd.Index(model.classes_).get_indexer(problem.y_test)
    return classification_scores(model.predict_proba(problem.X_test), positions)["log_loss"]


def _of_quantiles(quantiles: np.ndarray, interval: Any, y: np.ndarray) -> Scores:
    """CRPS = 2 mean over the levels q of max(q e, (q − 1) e), where e is y less the quantile at q."""
    excess = y - quantiles
    pinball = np.maximum(LEVELS[:, None] * excess, (LEVELS[:, None] - 1) * excess)
    lower, upper = interval
    coverage = np.mean((lower <= y) & (y <= upper))
    return {"crps": 2 * float(pinball.mean()), "coverage": float(coverage), "least bound": float(lower.min())}


def _file_megabytes(model: Any) -> float:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.safetensors")
        model.save(path)
        return path.stat().st_size / 1e6
