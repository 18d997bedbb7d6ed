"""An exported model under onnxruntime, in a process of its own: its agreement with Python, and its cost to start."""

import argparse
import importlib.util
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from aebgpu import PBPClassifier
from bench import problems
from bench.problems import Problem
from bench.report import Row, Table, Target, column

_IN_STDS = "Difference, standard deviations"
_IN_PROBABILITY = "Difference, probability"
_SERVER = """
import sys
sys.modules.update(torch=None, aebgpu=None)  # importing either now fails
import numpy, onnxruntime

session = onnxruntime.InferenceSession(sys.argv[1])
inputs = session.get_inputs()
with numpy.load(sys.argv[2]) as given:
    feed = {each.name: given[each.name] for each in inputs}
names = [each.name for each in session.get_outputs()]
numpy.savez(sys.argv[3], **dict(zip(names, session.run(None, feed))))
"""
# A child's ru_maxrss starts at its parent's, so the child reads its own peak.
_PRINT_PEAK = """
import os
if os.path.exists("/proc/self/status"):
    print(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0])
"""


class Cost(NamedTuple):
    seconds: float
    megabytes: float | None


add_options = problems.add_options


def run(options: argparse.Namespace) -> list[Table]:
    chosen = problems.chosen(options)[: 2 if options.quick else None]
    rows = [_measure(problem, str(options.device)) for problem in chosen]
    targets = [
        Target(_IN_STDS, column(rows, _IN_STDS), most=1e-3),
        Target(_IN_PROBABILITY, column(rows, _IN_PROBABILITY), most=1e-5),
        Target("First prediction, s", column(rows, "First prediction, s"), most=0.4),
        Target("Peak MB", column(rows, "Peak MB"), most=100),
    ]
    if importlib.util.find_spec("catboost"):
        cost = min(_cost("import catboost") for _ in range(3))
        rows.append({"Table": "Importing CatBoost", "First prediction, s": cost.seconds, "Peak MB": cost.megabytes})
    method = (
        "The default model is fitted, exported, and run by onnxruntime in a process that cannot import torch or "
        "aebgpu. The difference from Python is the largest over the test rows and the outputs, in predictive standard "
        "deviations or in probability. The first prediction is the whole life of a process that predicts one row, at "
        "best of three."
    )
    return [Table("Serving without torch", method, rows, targets=targets)]


def feed_for(model: Any, X: Any) -> dict[str, np.ndarray]:
    """What docs/serving.md tells a caller to pass."""
    if not isinstance(X, pd.DataFrame):
        return {"X": np.asarray(X, np.float64)}
    feed = {}
    for name, kind in model.column_kinds_.items():
        values = X[name]
        if kind.startswith("category"):
            feed[name] = values.astype("string").fillna("").to_numpy(str)
        elif kind == "date":
            since = pd.to_datetime(values, utc=True) - pd.Timestamp(0, tz="UTC")
            feed[name] = (since / pd.Timedelta(days=1)).to_numpy()
        elif kind == "duration":
            feed[name] = values.dt.total_seconds().to_numpy()
        elif kind == "time of day":
            feed[name] = (pd.to_timedelta(values.astype("string")) / pd.Timedelta(days=1)).to_numpy()
        elif kind == "number":
            feed[name] = values.to_numpy(np.float64, na_value=np.nan)
    return feed


def served(path: Path, feed: dict[str, Any]) -> tuple[dict[str, np.ndarray], Cost]:
    """The graph's outputs, from a new process."""
    with tempfile.TemporaryDirectory() as folder:
        given = Path(folder, "given.npz")
        results = Path(folder, "results.npz")
        np.savez(given, **feed)
        cost = _cost(_SERVER, path, given, results)
        with np.load(results) as outputs:
            return dict(outputs), cost


def difference(model: Any, X: Any, outputs: dict[str, np.ndarray], level: float = 0.9) -> float:
    """The largest from Python's results: in standard deviations, or in probability."""
    if isinstance(model, PBPClassifier):
        return float(np.abs(outputs["probabilities"] - model.predict_proba(X)).max())
    distribution = model.predict_distribution(X)
    expected = np.stack([distribution.mean, distribution.std, *distribution.interval(level)])
    found = np.stack([outputs[name] for name in ("mean", "std", "lower", "upper")])
    return float((np.abs(found - expected) / distribution.std).max())


def _measure(problem: Problem, device: str) -> Row:
    X = problem.X_test
    model = problem.estimator(device=device, random_state=0).fit(problem.X, problem.y)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        start = time.perf_counter()
        model.export(path)
        export_seconds = time.perf_counter() - start
        outputs, _ = served(path, feed_for(model, X))
        first = min(served(path, feed_for(model, X[:1]))[1] for _ in range(3))
        size = path.stat().st_size / 1e6

    return {
        "Table": problem.name,
        "First prediction, s": first.seconds,
        "Peak MB": first.megabytes,
        "File MB": size,
        "Export, s": export_seconds,
        _IN_STDS if problem.is_regression else _IN_PROBABILITY: difference(model, X, outputs),
    }


def _cost(code: str, *arguments: Path) -> Cost:
    start = time.perf_counter()
    kilobytes = subprocess.check_output([sys.executable, "-c", code + _PRINT_PEAK, *arguments], text=True)
    return Cost(time.perf_counter() - start, int(kilobytes) * 1024 / 1e6 if kilobytes else None)
