"""Writing a file so that a failure leaves the old one."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a path of the same name to write to. It takes the place of `path` only if the block succeeds."""
    path = Path(path).resolve()
    if not path.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: there is no folder {path.parent}. Create it first.")
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".aebgpu-") as folder:
        draft = Path(folder) / path.name
        yield draft
        with draft.open("rb+") as written:
            os.fsync(written.fileno())
        if path.is_file():
            shutil.copymode(path, draft)
        draft.replace(path)
