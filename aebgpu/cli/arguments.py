"""The command line's grammar. It imports nothing heavy, so that `--help` is instant."""

import argparse
import codecs
from pathlib import Path
from typing import Any

DELIMITERS = {"tab": "\t", "semicolon": ";", "pipe": "|", "comma": ",", "space": " "}
"""In the order in which they are tried: the later ones also occur inside values."""

_COLUMNS: dict[str, Any] = {"nargs": "+", "action": "extend", "default": [], "metavar": "COLUMN"}


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="aebgpu", description="Bayesian neural networks: from a data file to predictions with error bars."
    )
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=summary, description=f"{summary.capitalize()}.")
        subparser.add_argument("--device", default="auto", help="auto (the default), cpu, cuda or cuda:N")
        return subparser

    command("demo", "train on a small real data set and show the result")
    _add_training(command("fit", "train a model on a table"))

    predict = command("predict", "write one prediction for each row of a table")
    _add_model_and_table(predict)
    predict.add_argument("--out", type=Path, help="a .csv, .tsv or .parquet file (default: standard output)")

    evaluate = command("evaluate", "score a model on a table that has the targets")
    _add_model_and_table(evaluate)
    evaluate.add_argument("--json", action="store_true", help="print the scores as JSON")
    evaluate.add_argument("--plot", type=Path, metavar="FILE", help="draw predicted against actual, and calibration")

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
    group.add_argument("--task", choices=("regression", "classification"), help="default: regression for numbers")

    held_out = parser.add_argument_group("scores on held-out rows").add_mutually_exclusive_group()
    held_out.add_argument("--holdout", type=fraction, metavar="FRACTION", help="hold out this share of rows, at random")
    held_out.add_argument("--train-rows", type=positive, metavar="N", help="train on the first N rows (Year: 463715)")

    group = parser.add_argument_group("model (default: the estimator's own settings)")
    group.add_argument("--hidden", type=positive, nargs="+", metavar="UNITS", help="the width of each hidden layer")
    group.add_argument("--epochs", type=positive, metavar="N", help="passes over the rows")
    group.add_argument("--members", type=positive, metavar="N", help="networks in the mixture")
    group.add_argument("--paper", action="store_true", help="the published algorithm, for regression")
    group.add_argument("--seed", type=natural, default=0, metavar="N", help="default: 0")


def _add_model_and_table(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, help="a file written by `aebgpu fit`, or by `save` in Python")
    _add_table(parser)
    parser.add_argument("--level", type=fraction, default=0.9, help="the intervals' probability (default: 0.9)")
    group = parser.add_argument_group("for a model saved from Python: columns, by name or zero-based position")
    group.add_argument("--target", help="what the model predicts", **_COLUMNS)
    group.add_argument("--drop", help="other columns that it does not take", **_COLUMNS)


def _add_table(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("table", type=Path, help="delimited or space-aligned text (also .gz, .zip), .parquet or .npy")
    group = parser.add_argument_group("reading text (default: found from the first lines)")
    group.add_argument("--delimiter", choices=[*DELIMITERS, ",", ";", "|"], metavar="NAME", help=", ".join(DELIMITERS))
    group.add_argument("--decimal", choices=(".", ","), metavar="MARK", help="the decimal mark: . or ,")
    group.add_argument("--header", action=argparse.BooleanOptionalAction, help="whether the first row holds names")
    group.add_argument("--skip-lines", type=natural, metavar="N", help="the number of lines above the table")
    group.add_argument("--encoding", type=encoding, default="utf-8", help="such as cp1252 or utf-16 (default: utf-8)")


def natural(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 0 up")
    return int(text)


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 up")
    return int(text)


def fraction(text: str) -> float:
    if not 0 < float(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not between 0 and 1")
    return float(text)


def encoding(text: str) -> str:
    try:
        "".encode(text)
    except LookupError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a known text encoding") from None
    return "utf-8-sig" if codecs.lookup(text).name == "utf-8" else text  # the same, less a byte-order mark
