import importlib.util
import random
import resource
import subprocess
import sys
import threading

import numba
import pytest

from aebgpu.kernels import compiling
from aebgpu.kernels.cpu import cache

SOURCE = """
from aebgpu.kernels.cpu.jit import kernel
from aebgpu.kernels.cpu.simd import aligned

@kernel
def tripled(number):
    memory = aligned(1)
    memory[0] = number
    return 3 * memory[0]
"""


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.delenv("NUMBA_CACHE_DIR", raising=False)
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    path = tmp_path / "example.py"
    path.write_text(SOURCE)
    return path


def compiles(source, expected=6):
    """Run the kernel as a new process would, and say whether it had to be compiled."""
    spec = importlib.util.spec_from_file_location("example", source)
    module = importlib.util.module_from_spec(spec)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "example", module)
        spec.loader.exec_module(module)
        assert module.tripled(2) == expected
    return not module.tripled.stats.cache_hits


def test_a_later_process_loads_without_starting_the_compiler(source):
    assert compiles(source)
    script = (
        f"import sys; sys.path.append({str(source.parent)!r}); from example import tripled; "
        "print(tripled(2), len(tripled.stats.cache_hits), 'numba.np.linalg' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["6.0", "1", "False"]


def test_only_the_first_compile_of_a_process_is_announced(source, caplog, monkeypatch):
    def announcements():
        caplog.clear()
        compiles(source)
        return sum("is compiling" in message for message in caplog.messages)

    compiling.announce.cache_clear()
    assert announcements() == 1
    monkeypatch.setattr(cache, "_VERSION", b"another")
    assert announcements() == 0
    compiling.announce.cache_clear()
    assert announcements() == 0  # it is loaded from the disk


def test_only_a_slow_first_launch_on_a_gpu_is_announced(caplog, monkeypatch):
    compiling.announce.cache_clear()
    with compiling.announced():
        pass
    assert not caplog.messages
    monkeypatch.setattr(compiling, "_PATIENCE", 0)
    with compiling.announced():
        for timer in threading.enumerate():
            if isinstance(timer, threading.Timer):
                timer.join()
    assert "is compiling" in caplog.text


def test_changed_sources_are_compiled_again(source, monkeypatch):
    assert compiles(source)
    assert not compiles(source)
    source.write_text(SOURCE.replace("3 *", "4 *"))
    assert compiles(source, expected=8)
    monkeypatch.setattr(cache, "_VERSION", b"a file that the kernel imports has changed")
    assert compiles(source, expected=8)
    assert len(list(source.parent.glob("__pycache__/*"))) == 1


def test_no_folder_can_be_written(source, monkeypatch):
    """Files stand where the folders would go, since permissions do not bind root."""
    (source.parent / "__pycache__").touch()
    monkeypatch.setenv("HOME", str(source))
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    assert compiles(source)
    assert compiles(source)


def test_a_full_disk_leaves_nothing_behind(source):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        compiled = compiles(source)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert compiled
    assert not list(source.parent.glob("__pycache__/*"))


def test_a_damaged_file_is_replaced(source):
    assert compiles(source)
    (path,) = source.parent.glob("__pycache__/*")
    whole = path.read_bytes()
    places = random.Random(0).sample(range(len(whole)), 3)
    flipped = [whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in places]
    for damaged in (b"", whole[:1000], bytes(len(whole)), *flipped):
        path.write_bytes(damaged)
        assert compiles(source)
        assert not compiles(source)
