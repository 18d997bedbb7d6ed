"""The command line's grammar. It imports nothing heavy, so that `--help` is instant."""

import argparse
from pathlib import Path
from typing import Any

DELIMITERS = {"tab": "\t", "semicolon": ";", "pipe": "|", "comma": ",", "space": " "}
"""In the order in which they are tried: the later ones also occur inside values."""

_TASKS = "regression", "classification", "real", "positive", "count", "share"
_COLUMNS: dict[str, Any] = {"nargs": "+", "action": "extend", "default": [], "metavar": "COLUMN"}
_VALUES: dict[str, Any] = _COLUMNS | {"metavar": "VALUE"}


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("aebgpu", description="From a data file to predictions with error bars.")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        subparser.add_argument("--device", default="auto", help="auto (the default), cpu, cuda or cuda:N")
        return subparser

    command("demo", "train on a small real data set and show the result")
    _add_training(command("fit", "train a model on a table"))
    predict = command("predict", "write one prediction for each row of a table")
    predict.add_argument("--out", type=Path, help="a .csv, .tsv or .parquet file (default: standard output)")

    evaluate = command("evaluate", "score a model on a table that has the targets")
    evaluate.add_argument("--json", action="store_true", help="print the scores as JSON")
    evaluate.add_argument("--plot", type=Path, metavar="FILE", help="draw the fit, calibration and importances")

    export = command("export", "write a model as an ONNX graph, which runs without torch")
    export.add_argument("--out", type=Path, required=True, help="the file to write, such as model.onnx")
    for each in (predict, evaluate, export):
        each.add_argument("model", type=Path, help="a file written by `aebgpu fit`, or by `save` in Python")
        each.add_argument("--level", type=fraction, default=0.9, help="the intervals' probability (default: 0.9)")
    for each in (predict, evaluate):
        _add_table(each)
        each.add_argument("--target", help="what the model predicts, if it does not know the names", **_COLUMNS)
        each.add_argument("--drop", help="other columns that it does not take, if they go by order", **_COLUMNS)

    command("info", "say which backend each operation would use, and why")
    return parser


def _add_training(parser: argparse.ArgumentParser) -> None:
    _add_table(parser)
    parser.add_argument("--out", type=Path, required=True, help="the model file to write, such as model.safetensors")
    parser.add_argument("--quiet", action="store_true", help="show no progress bar")

    group = parser.add_argument_group("columns, by name or zero-based position")
    group.add_argument("--target", required=True, help="what to predict", **_COLUMNS)
    group.add_argument("--drop", help="leave these out", **_COLUMNS)
    group.add_argument("--text", help="treat these as categories, whatever they look like", **_COLUMNS)
    group.add_argument("--numbers", help="treat these as numbers, even if they look like identifiers", **_COLUMNS)
    group.add_argument("--groups", nargs=1, default=[], metavar="COLUMN", help="hold out each subject's rows together")
    group.add_argument("--task", choices=_TASKS, help="default: classification for text or two values")

    held_out = parser.add_argument_group("scores on held-out rows").add_mutually_exclusive_group()
    held_out.add_argument("--holdout", type=fraction, metavar="FRACTION", help="hold out this share of rows, at random")
    held_out.add_argument("--train-rows", type=positive, metavar="N", help="train on the first N rows (Year: 463715)")

    group = parser.add_argument_group("model (default: the estimator's own settings)")
    group.add_argument("--hidden", type=positive, nargs="+", metavar="UNITS", help="the width of each hidden layer")
    group.add_argument("--epochs", type=positive, metavar="N", help="passes over the rows")
    group.add_argument("--members", type=positive, metavar="N", help="networks in the mixture")
    group.add_argument("--paper", action="store_true", help="the published algorithm, for regression")
    group.add_argument("--seed", type=natural, default=0, metavar="N", help="default: 0")


def _add_table(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("table", type=Path, help="delimited or aligned text (also .gz, .zip), .xlsx, .parquet or .npy")
    group = parser.add_argument_group("reading (default: found from the file, or as in training)")
    group.add_argument("--missing", help="further values that are gaps; `stray` is every odd cell", **_VALUES)
    group.add_argument("--not-missing", help="labels, such as NA, that are not gaps", **_VALUES)
    group.add_argument("--date-order", choices=("dmy", "mdy", "ymd"), help="of dates such as 01/02/03")
    group.add_argument("--sheet", metavar="NAME", help="of a workbook (default: the first)")
    group.add_argument("--delimiter", choices=[*DELIMITERS, ",", ";", "|"], metavar="NAME", help=", ".join(DELIMITERS))
    group.add_argument("--decimal", choices=(".", ","), metavar="MARK", help="the decimal mark: . or ,")
    group.add_argument("--header", action=argparse.BooleanOptionalAction, help="whether the first row holds names")
    group.add_argument("--skip-lines", type=natural, metavar="N", help="the number of lines above the table")
    group.add_argument("--encoding", default="utf-8", help="such as cp1252 or utf-16 (default: utf-8)")


def natural(text: str, least: int = 0) -> int:
    if not text.isdecimal() or int(text) < least:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {least} up")
    return int(text)


def positive(text: str) -> int:
    return natural(text, least=1)


def fraction(text: str) -> float:
    if not 0 < float(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not between 0 and 1")
    return float(text)
