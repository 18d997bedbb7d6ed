"""The exact sweep's time for a row, and a whole fit of `paper()`, beside the C program's."""

import argparse
import functools
from pathlib import Path

import torch
from matplotlib.figure import Figure
from threadpoolctl import threadpool_limits

from aebgpu import PBPRegressor
from aebgpu.kernels.stack import Rows, Stack, Visits
from aebgpu.ops.pbp.sweep import sweep
from bench import synthetic
from bench.report import Cell, Table, Target, column
from bench.speed import authors
from bench.speed.devices import device_tables
from bench.timing import seconds, seconds_once

SHAPES = (13, 50, 1), (9, 100, 1), (90, 100, 1), (13, 50, 50, 1), (90, 100, 100, 1), (90, 100, 100, 100, 100, 1)
UNTUNED_SHAPES = (3, 17, 1), (250, 64, 1), (33, 200, 31, 1)
FITS = (277, 6, 50), (927, 8, 50), (8611, 4, 50), (41_157, 9, 100)
"""The rows, features and hidden units of Yacht, Concrete, Power and Protein."""
FIGURE = "sweep.png"
_ROWS = 4000
_H100_MICROSECONDS = {"13-50-1": 0.45, "90-100-1": 0.8, "90-100-100-1": 3, "90-100-100-100-100-1": 8}

add_options = authors.add_option


def run(options: argparse.Namespace) -> list[Table]:
    device = options.device
    rows = [_time_shape(sizes, device, options.c_library) for sizes in (*SHAPES, *UNTUNED_SHAPES)]
    figure = f"{device.type}-{FIGURE}"
    _draw(rows, options.figures / figure)
    method = (
        f"Microseconds a row for one network in float32, over {_ROWS:,} synthetic rows: after one epoch of `paper()` "
        f"and after 40. The last three shapes played no part in tuning."
    )
    if options.c_library:
        method += " The C program has one core, and computes in float64."
    fits = FITS[:2] if options.quick else FITS
    whole = "Seconds for `fit` from NumPy arrays, once compiled, on synthetic rows with the shapes of four UCI sets."
    fitted = [_time_fit(*fit, device, options.c_library) for fit in fits]
    return [
        Table("The exact sweep", method, rows, figure, _targets(rows, fitted, device)),
        Table("A whole fit", whole, fitted),
        *device_tables(device),
    ]


def _targets(rows: list[dict[str, Cell]], fitted: list[dict[str, Cell]], device: torch.device) -> list[Target]:
    if device.type == "cpu":
        gains = column(rows[: len(SHAPES)], "Times as fast")
        return [Target("Speed over the C program's (--c-library)", gains, least=15)]
    one = column(fitted, "paper()")
    eight = {name: time / one[name] for name, time in column(fitted, "paper(n_estimators=8)").items()}
    targets = [Target("8 members' time over one's on an H100", eight, most=1.3)]
    for shape, most in _H100_MICROSECONDS.items():
        times = {heading: column(rows, heading)[shape] for heading in ("Early", "Late", "132 networks")}
        targets.append(Target(f"{shape} on an H100, µs", times, most=most))
    return targets


def _time_shape(sizes: tuple[int, ...], device: torch.device, library: Path | None) -> dict[str, Cell]:
    x, y = synthetic.rows(_ROWS, sizes[0])

    def microseconds(epochs: int, networks: int) -> float:
        model = PBPRegressor.paper(hidden_layer_sizes=sizes[1:-1], n_epochs=epochs, device=device, random_state=0)
        shape, *start = model.fit(x, y).model_.ensemble.views[0].stack
        inputs, targets = torch.tensor(x, device=device), torch.tensor(y[:, None] / y.std(), device=device)
        visits = Visits([Rows(inputs, targets, None, 0, _ROWS, seed) for seed in range(networks)])
        stops, skipped = torch.full((networks,), _ROWS), torch.zeros(networks, dtype=torch.int64, device=device)

        def epoch() -> None:
            sweep(Stack(shape, *(part.repeat_interleave(networks, 0) for part in start)), visits, 0, stops, skipped)

        return 1e6 * seconds(epoch, device, 0.2) / _ROWS

    early, late = microseconds(1, 1), microseconds(40, 1)
    row: dict[str, Cell] = {"Shape": "-".join(map(str, sizes)), "Early": early, "Late": late}
    if device.type == "cuda":
        row["132 networks"] = microseconds(40, 132)
    if library:
        theirs = authors.Network(library, sizes)
        with threadpool_limits(1):
            peer = 1e6 * seconds(functools.partial(theirs.fit, x, y, 1), torch.device("cpu")) / _ROWS
        row |= {"C program": peer, "Times as fast": peer / max(early, late)}
    return row


def _time_fit(count: int, features: int, width: int, device: torch.device, library: Path | None) -> dict[str, Cell]:
    x, y = synthetic.rows(count, features)
    models = {"paper()": PBPRegressor.paper()}
    if device.type == "cuda":
        models["paper(n_estimators=8)"] = PBPRegressor.paper(n_estimators=8)
    row: dict[str, Cell] = {"Rows × features, units": f"{count:,} × {features}, {width}"}
    for name, model in models.items():
        model.set_params(hidden_layer_sizes=(width,), device=device, random_state=0)
        row[name] = seconds(functools.partial(model.fit, x, y), device)
    if library:
        theirs = authors.Network(library, (features, width, 1))
        with threadpool_limits(1):
            row["C program"] = seconds_once(lambda: theirs.fit(x, y, 40), torch.device("cpu"))
    return row


def _draw(rows: list[dict[str, Cell]], path: Path) -> None:
    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.subplots()
    for offset, heading, label in ((-0.2, "Late", "aebgpu"), (0.2, "C program", "The authors' C program")):
        if heading in rows[0]:
            times = [float(row[heading] or 0) for row in rows]
            bars = axes.barh([place + offset for place in range(len(rows))], times, 0.4, label=label)
            axes.bar_label(bars, fmt="%.3g", padding=2, fontsize=8)
    axes.set_yticks(range(len(rows)), [str(row["Shape"]) for row in rows])
    axes.set(xscale="log", xlabel="Microseconds a row")
    axes.margins(x=0.12)
    axes.invert_yaxis()
    axes.legend()
    figure.savefig(path, dpi=110)
