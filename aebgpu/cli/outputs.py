"""Writing results without harm to the inputs or to whoever opens them."""

import os
import sys
from pathlib import Path

import pandas as pd

from aebgpu.cli.notation import is_number
from aebgpu.files import replacing


def check_output(path: Path | None, *inputs: Path) -> None:
    """Refuse, before any work is done, an output that cannot or must not be written."""
    if path is None:
        return
    if path.exists() and any(path.samefile(source) for source in inputs):
        raise ValueError(f"{path} is an input of this command. Choose another name for the output.")
    if path.exists() and not path.is_file():
        raise ValueError(f"{path} is a folder or a device. Name a file for the output.")
    if path.exists() and not os.access(path, os.W_OK):
        raise ValueError(f"{path} is read-only. Choose another name for the output.")
    if not os.access(path.resolve().parent, os.W_OK):
        raise ValueError(f"Cannot write {path}: its folder is missing or read-only.")


def write_table(frame: pd.DataFrame, path: Path | None) -> None:
    if path is None:
        _inert(frame).to_csv(sys.stdout, index=False, lineterminator="\n")
        return
    suffixes = [suffix.lower() for suffix in path.suffixes]
    if path.suffix.lower() in (".npy", ".npz", ".xlsx", ".xls", ".ods", ".json", ".zst"):
        raise ValueError(f"Cannot write {path} in that format. End its name in .csv, .tsv or .parquet.")
    with replacing(path) as draft:
        if path.suffix.lower() in (".parquet", ".pq"):
            import pyarrow.parquet

            pyarrow.parquet.write_table(pyarrow.Table.from_pandas(frame), draft)
        else:
            _inert(frame).to_csv(draft, index=False, sep="\t" if ".tsv" in suffixes else ",")


def _inert(frame: pd.DataFrame) -> pd.DataFrame:
    """Put an apostrophe before each label that a spreadsheet would run as a formula."""
    if "label" not in frame:
        return frame
    formulas = (text for text in frame["label"].unique() if text[1:] and text[0] in "=+-@" and not is_number(text))
    return frame.replace({"label": {text: f"'{text}" for text in formulas}})
