"""What a GPU fit would do, counted on the tests' pretend GPU: its steps, launches and waits. It needs no GPU."""

import argparse
import os
from typing import Any

import numpy as np
import pytest
from sklearn.datasets import load_diabetes

from aebgpu import PBPRegressor, datasets
from bench import synthetic
from bench.report import Row, Table, Target, column

_SMALL = 6000, 30


def run(options: argparse.Namespace) -> list[Table]:
    if options.device.type == "cuda":
        return []
    os.environ["TRITON_INTERPRET"] = "1"  # before Triton is imported
    from tests.emulation.pretend import PretendGPU

    with pytest.MonkeyPatch.context() as patch, PretendGPU(patch).installed() as gpu:
        year = datasets.YEAR_TRAINING_ROWS // (50 if options.quick else 1), 90
        return [_whole_fits(gpu, [_SMALL, year]), _emulated(gpu, epochs=1 if options.quick else 3)]


def _whole_fits(gpu: Any, shapes: list[tuple[int, int]]) -> Table:
    rows: list[Row] = []
    for count, features in shapes:
        x, y = synthetic.rows(count, features)
        _reset(gpu)
        model = PBPRegressor(device="cuda", random_state=0).fit(x, y)
        row: Row = {"Rows × columns": f"{count:,} × {features}", "Epochs": len(model.history_), "Steps": _steps(model)}
        row |= {"Torch's operators": gpu.operators, "Waits": gpu.waits.total()}
        model.predict(x[:1])
        _reset(gpu)
        model.predict(x[:1])
        rows.append(row | {"One row's operators": gpu.operators, "One row's waits": gpu.waits.total()})
    method = (
        "The default regressor on synthetic rows, and then `predict` for one of them. Numba stands in for the kernels. "
        "Steps are those that follow each other. Torch's operators are those on the GPU's tensors, other than views, "
        "outside the kernels' own launchers. A wait is a call that stops the host until the GPU has caught up."
    )
    targets = [
        Target("Steps", column(rows, "Steps"), most=4000),
        Target("Waits in a fit", column(rows, "Waits"), most=40),
        Target("Waits in one row's predict", column(rows, "One row's waits"), most=1),
    ]
    return Table("Steps and waits of a GPU fit", method, rows, targets=targets)


def _emulated(gpu: Any, epochs: int) -> Table:
    x, y = load_diabetes(return_X_y=True)
    settings: dict[str, Any] = {"n_epochs": epochs, "n_estimators": 2, "random_state": 0}
    expected = PBPRegressor(device="cpu", batch_size=4096, **settings).fit(x[:300], y[:300])
    gpu.use_real_kernels()
    _reset(gpu)
    model = PBPRegressor(device="cuda", **settings).fit(x[:300], y[:300])
    launches = gpu.launches.copy()
    (mean, _), (expected_mean, std) = (each.predict(x[300:], return_std=True) for each in (model, expected))
    graphs = launches.pop("capture"), launches.pop("replay")
    row: Row = {
        "Steps": _steps(model),
        "Kernel launches": launches.total(),
        "Graphs captured": graphs[0],
        "Graphs replayed": graphs[1],
        "Largest difference from the CPU": f"{np.max(np.abs(mean - expected_mean) / std):.0e}",
    }
    method = (
        f"The default with two members and {epochs} epochs, on 300 rows of scikit-learn's diabetes set: Triton's "
        "kernels in their interpreter, and the eigensolver's PTX in the emulator. Launches are those of all three "
        "views, which run side by side, in graphs or not. The difference is that of the other rows' means from those "
        "with `batch_size=4096` on the CPU, in predictive standard deviations."
    )
    return Table("A real table through the real kernels", method, [row])


def _reset(gpu: Any) -> None:
    gpu.waits.clear()
    gpu.launches.clear()
    gpu.operators = 0


def _steps(model: PBPRegressor) -> int:
    return sum(entry["steps"] for entry in model.history_)
