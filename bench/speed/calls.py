"""Every public call of the estimators on a small and a large input, and the time to start."""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable

import numpy as np
import torch

from aebgpu import PBPClassifier, PBPRegressor, fit_many, load
from bench import synthetic
from bench.report import Cell, Table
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
    sizes = (333, 7), (5003 if options.quick else 20_011, 37)
    with tempfile.TemporaryDirectory() as folder:
        timings = [
            {
                name: 1e3 * seconds(call, options.device, 0.2)
                for name, call in _calls(*size, options.device, folder).items()
            }
            for size in sizes
        ]
    headings = [f"{rows:,} × {features}" for rows, features in sizes]
    rows: list[dict[str, Cell]] = [
        {"Call": name} | {heading: timing[name] for heading, timing in zip(headings, timings, strict=True)}
        for name in timings[0]
    ]
    method = (
        "Milliseconds with the default settings, on synthetic NumPy rows whose shapes played no part in tuning. "
        "Target on a CPU: 0.2 ms to predict one row."
    )
    return [Table("Public calls", method, rows), _start_up(options.device)]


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


def _start_up(device: torch.device) -> Table:
    rows: list[dict[str, Cell]] = []
    for name, batch_size in (("Default", "auto"), ("With minibatches", "64")):
        with tempfile.TemporaryDirectory() as cache:
            caches = {f"{library}_CACHE_DIR": cache for library in ("NUMBA", "CUPY", "TRITON")}
            command = [sys.executable, "-c", _FIRST_FIT, str(device), batch_size]
            first, later = (float(subprocess.check_output(command, env=os.environ | caches)) for _ in range(2))
        rows.append({"Fit": name, "First after installing": first, "In a later process": later})
    method = "Seconds beyond the imports to fit and predict 500 × 13 rows in a new process. Targets: 20 s, and 1 s."
    return Table("Start-up", method, rows)
