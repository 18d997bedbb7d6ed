"""Writing a file so that a failure leaves the old one, and nothing else."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

_OPEN_FILES = Path("/proc/self/fd")


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Yield a file to write to. It takes the place of `path` only if the block succeeds."""
    if os.path.exists(path) and not os.path.isfile(path):
        raise ValueError(f"Cannot write {path}: it is a folder, a pipe or a device. Name a file.")
    path = Path(path).resolve()  # a link stays, and its target is replaced
    if not path.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: there is no folder {path.parent}. Create it first.")
    draft = path.with_name(f".aebgpu-{secrets.token_hex(8)}")
    try:
        with _drafting(draft) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if path.is_file():
            shutil.copymode(path, draft)
        draft.replace(path)
    except OSError as error:
        is_about_the_draft = error.filename is None or str(draft) in map(str, (error.filename, error.filename2))
        if error.errno is None or not is_about_the_draft:
            raise
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


@contextlib.contextmanager
def _drafting(draft: Path) -> Iterator[BinaryIO]:
    """On Linux the draft gets its name only when it is whole, so even a process that is killed leaves nothing."""
    descriptor = None
    if _OPEN_FILES.is_dir():
        with contextlib.suppress(AttributeError, OSError):  # another system, or a file system without unnamed files
            descriptor = os.open(draft.parent, os.O_TMPFILE | os.O_RDWR, 0o666)
    with open(draft if descriptor is None else descriptor, "w+b") as file:
        yield file
        if descriptor is not None:  # any dst_dir_fd selects linkat, which alone follows the link
            os.link(_OPEN_FILES / str(descriptor), draft, dst_dir_fd=descriptor)
