from pathlib import Path

import pytest

from aebgpu.cli.arguments import build_parser
from aebgpu.cli.fit import read_examples


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def read():
    """What `aebgpu fit` would train on: `schema, X, y = read(text, "--target y")`. `name` may exist already."""

    def read(content=None, arguments="--target y", name="table.csv"):
        if content is not None:
            Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
        schema, (X, y), _ = read_examples(build_parser().parse_args(["fit", name, "--out", "m", *arguments.split()]))
        return schema, X, y

    return read
