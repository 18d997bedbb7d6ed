import io
import shlex
from pathlib import Path

import pandas as pd
import pytest

from aebgpu.cli import main
from aebgpu.cli.arguments import build_parser
from aebgpu.cli.fit import read_training_table


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def read():
    """The typed frame that `aebgpu fit` reads: `read(text, "--target y")`. `name` may exist already."""

    def read(content=None, arguments="--target y", name="table.csv"):
        if content is not None:
            Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_training_table(build_parser().parse_args(["fit", name, "--out", "m", *shlex.split(arguments)]))[0]

    return read


@pytest.fixture
def run(capsys):
    """The standard output of a command that succeeds, or the message of one that fails. `run.notes` has the remarks."""

    def run(command, status=0):
        quiet = ["--quiet"] if command.startswith("fit") else []
        outcome = main([*shlex.split(command), "--device", "cpu", *quiet])
        out, run.notes = capsys.readouterr()
        assert outcome == status, run.notes
        return run.notes if status else out

    return run


@pytest.fixture
def predict(run):
    """What the model `m` predicts for a table given as a frame, as text, or by name."""

    def predict(table, arguments=""):
        if not isinstance(table, str):
            table = table.to_csv(index=False)
        if "\n" in table:
            Path("new.csv").write_text(table, encoding="utf-8")
            table = "new.csv"
        text = run(f"predict m {table} {arguments}")
        return pd.read_csv(io.StringIO(text), keep_default_na=False)

    return predict
