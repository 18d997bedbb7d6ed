"""A save that fails leaves the old file, and nothing else."""

import errno
import os
import resource
import signal
import stat
import subprocess
import sys

import pytest

from aebgpu import PBPRegressor, files, load

KILLED = """
import os, signal, sys
from aebgpu.files import replacing

with replacing(sys.argv[1]) as file:
    file.write(bytes(100_000))
    os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.fixture
def model(problem):
    return PBPRegressor(3, n_epochs=1).fit(*problem(20))


@pytest.fixture
def old_file(tmp_path):
    """The test must leave it as it is, and alone in its folder."""
    path = tmp_path / "model"
    path.write_bytes(b"old")
    yield path
    assert path.read_bytes() == b"old"
    assert list(tmp_path.iterdir()) == [path]


@pytest.fixture(params=["unnamed draft", "named draft"])
def drafts(request, monkeypatch):
    if request.param == "named draft":
        monkeypatch.delattr(os, "O_TMPFILE", raising=False)


def test_a_full_disk_names_the_file(model, old_file, drafts):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(OSError, match="too large") as caught:
            model.save(old_file)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert caught.value.filename == str(old_file)


@pytest.mark.parametrize("step", ["fsync", "chmod", "replace"])
@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left")], ids=repr)
def test_a_failure_at_any_step(model, old_file, drafts, monkeypatch, step, error):
    def fail(*_arguments, **_options):
        raise error

    with monkeypatch.context() as patch, pytest.raises(type(error)):  # noqa: PT012
        patch.setattr(os, step, fail)
        model.save(old_file)


def test_a_killed_process(old_file):
    try:
        os.close(os.open(old_file.parent, os.O_TMPFILE | os.O_RDWR))
    except (AttributeError, OSError):
        pytest.skip("this file system has no unnamed files")
    assert subprocess.run([sys.executable, "-c", KILLED, old_file]).returncode == -signal.SIGKILL


def test_annotations_that_are_not_json(model, old_file):
    model.annotations_["when"] = object()
    with pytest.raises(TypeError, match="only numbers, text, lists and dicts"):
        model.save(old_file)


def test_more_text_than_a_header_holds(model, old_file, monkeypatch):
    monkeypatch.setattr("aebgpu.pbp.storage.file._MOST_HEADER_BYTES", 10**6)
    model.annotations_["notes"] = "é" * 10**6
    with pytest.raises(ValueError, match="limit is 1 MB"):
        model.save(old_file)


def test_an_error_about_another_file_keeps_its_name(old_file):
    with pytest.raises(FileNotFoundError, match="absent"), files.replacing(old_file):
        old_file.with_name("absent").read_bytes()


def test_only_a_file_is_replaced(model, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    (link := tmp_path / "link").symlink_to(pipe)
    for path in (pipe, link, tmp_path):
        with pytest.raises(ValueError, match="a folder, a pipe or a device"):
            model.save(path)
        with pytest.raises(FileNotFoundError, match="no model file"):
            load(path)
    with pytest.raises(FileNotFoundError, match="no folder"):
        model.save(tmp_path / "absent" / "model")
    assert pipe.is_fifo()
    assert set(tmp_path.iterdir()) == {pipe, link}


def test_links_and_permissions_stay(model, tmp_path, drafts):
    (path := tmp_path / "model").touch(0o600)
    (link := tmp_path / "link").symlink_to(path)
    model.save(link)
    assert link.is_symlink()
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert load(path).history_ == model.history_
