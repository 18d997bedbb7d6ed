"""Every public call of the estimators on a small and a large input, and the time to start."""

import argparse
import functools
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable

import numpy as np
import polars as pl
import torch
from catboost import CatBoostRegressor

from aebgpu import PBPClassifier, PBPRegressor, fit_many, load
from bench import synthetic
from bench.report import Row, Table, Target, column
from bench.timing import seconds

_FIRST_FIT = """
import sys, time, numpy, numba, torch
from aebgpu import PBPRegressor
x = numpy.random.default_rng(0).standard_normal((500, 13))
start = time.perf_counter()
model = PBPRegressor(device=sys.argv[1], batch_size="auto" if sys.argv[2] == "auto" else int(sys.argv[2]))
model.fit(x, x[:, 0] ** 2).predict(x)
print(time.perf_counter() - start)
"""


def run(options: argparse.Namespace) -> list[Table]:
    device = options.device
    return [
        _public_calls(2003 if options.quick else 20_011, device),
        _one_row_of_a_frame(device),
        _many_rows(50_000 if options.quick else 1_000_000, device),
        _start_up(device),
    ]


def _public_calls(most_rows: int, device: torch.device) -> Table:
    timings = {}
    for count, features in (333, 7), (most_rows, 37):
        with tempfile.TemporaryDirectory() as folder:
            calls = _calls(count, features, device, folder)
            timings[f"{count:,} × {features}"] = {name: 1e3 * seconds(calls[name], device, 0.2) for name in calls}
    by_call = {name: {size: timing[name] for size, timing in timings.items()} for name in calls}
    rows: list[Row] = [{"Call": name, **times} for name, times in by_call.items()]
    method = "Milliseconds with the default settings, on synthetic NumPy rows whose shapes played no part in tuning."
    most = {"`predict`, one row": 0.2, "`partial_fit`, one row": 0.4} if device.type == "cpu" else {}
    targets = [Target(f"{name}, ms", by_call[name], most=most[name]) for name in most]
    return Table("Public calls", method, rows, targets=targets)


def _calls(count: int, features: int, device: torch.device, folder: str) -> dict[str, Callable[[], object]]:
    x, y = synthetic.rows(count, features)
    labels, path = np.digitize(y, [-0.5, 0.5]), f"{folder}/model.safetensors"
    model, classifier = PBPRegressor(device=device, random_state=0), PBPClassifier(device=device, random_state=0)
    papers = [PBPRegressor.paper(device=device, random_state=seed) for seed in range(10)]
    return {
        "`PBPRegressor.fit`": lambda: model.fit(x, y),
        "`fit_many`, 10 of `paper()`": lambda: fit_many(papers, (x, y)),
        "`predict`, one row": lambda: model.predict(x[:1]),
        "`predict` with `return_std`, one row": lambda: model.predict(x[:1], return_std=True),
        "`predict` with `return_std`": lambda: model.predict(x, return_std=True),
        "`predict_distribution`, `log_prob`": lambda: model.predict_distribution(x).log_prob(y),
        "`predict_distribution`, `interval`": lambda: model.predict_distribution(x).interval(),
        "`predict_distribution`, `sample(100)`": lambda: model.predict_distribution(x).sample(100),
        "`sample_functions(100)`, called": lambda: model.sample_functions(100)(x),
        "`to_module`": model.to_module,
        "`save`": lambda: model.save(path),
        "`load`": lambda: load(path, device),
        "`partial_fit`, one row": lambda: model.partial_fit(x[:1], y[:1]),
        "`PBPClassifier.fit`, 3 classes": lambda: classifier.fit(x, labels),
        "`predict_proba`, one row": lambda: classifier.predict_proba(x[:1]),
        "`predict_proba`": lambda: classifier.predict_proba(x),
        "`predict_distribution`, `epistemic_entropy`": lambda: classifier.predict_distribution(x).epistemic_entropy,
    }


def _one_row_of_a_frame(device: torch.device) -> Table:
    frame, y = synthetic.frame(2000, 30, 20)
    texts = frame.columns[::5].tolist()
    model = PBPRegressor(random_state=0, device=device).fit(frame, y)
    rival = CatBoostRegressor(cat_features=texts, verbose=False, allow_writing_files=False).fit(frame, y)
    row = frame[:1]
    forms = {
        "pandas": row,
        "pandas, with categories": row.astype(dict.fromkeys(texts, "category")),
        "polars": pl.from_pandas(row),
    }
    times = {form: 1e3 * seconds(functools.partial(model.predict, X), device) for form, X in forms.items()}
    rival_time = 1e3 * seconds(functools.partial(rival.predict, row), device)
    method = "Milliseconds for `predict`, with the defaults. The frame is synthetic, and 6 of its 30 columns are text."
    targets = [
        Target("One row of a frame, ms", times, most=0.5),
        Target("One row of a pandas frame, ms, against CatBoost's", times["pandas"], most=rival_time),
    ]
    rows: list[Row] = [{**times, "CatBoost, pandas": rival_time}]
    return Table("One row of a DataFrame", method, rows, targets=targets if device.type == "cpu" else [])


def _many_rows(count: int, device: torch.device) -> Table:
    x, y = synthetic.rows(count, 10)
    model = PBPRegressor(random_state=0, device=device).fit(x[:2000], y[:2000])
    with_std = seconds(lambda: model.predict(x, return_std=True), device)
    interval = seconds(lambda: model.predict_distribution(x).interval(), device)
    row: Row = {"`predict` with `return_std`": with_std, "`predict_distribution`, `interval`": interval}
    method = f"Seconds for {count:,} × 10 synthetic NumPy rows, by the default fitted to 2,000 of them."
    target = Target("The interval's time over that of predict with return_std", interval / with_std, most=2)
    return Table("Many rows", method, [row], targets=[target])


def _start_up(device: torch.device) -> Table:
    rows: list[Row] = []
    for name, batch_size in (("Default", "auto"), ("With minibatches", "64")):
        with tempfile.TemporaryDirectory() as cache:
            caches = {f"{library}_CACHE_DIR": cache for library in ("NUMBA", "CUPY", "TRITON")}
            command = [sys.executable, "-c", _FIRST_FIT, str(device), batch_size]
            first, later = (float(subprocess.check_output(command, env=os.environ | caches)) for _ in range(2))
        rows.append({"Fit": name, "First after installing": first, "In a later process": later})
    method = "Seconds beyond the imports to fit and predict 500 × 13 rows in a new process."
    most = {"First after installing": 15, "In a later process": 0.3}
    targets = [Target(f"{when}, s", column(rows, when)["Default"], most=most[when]) for when in most]
    return Table("Start-up", method, rows, targets=targets)
