import contextlib
import importlib.metadata
import importlib.util
import os
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

from aebgpu.kernels.cuda import runtime
from aebgpu.ops import backend, selfcheck
from tests.emulation import cards, ptx


def mend_the_interpreter_of_triton_3_6():
    """With NumPy 2.4 it cannot loop to a bound given at run time (triton#9171)."""
    if importlib.util.find_spec("triton") is None or not importlib.metadata.version("triton").startswith("3.6."):
        return
    from triton.runtime import interpreter

    original = interpreter._patch_lang_tensor

    def patch_lang_tensor(tensor, scope):
        original(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_lang_tensor


def quicken_the_interpreter():
    """It patches all of `triton.language` again at each call of a device function, which takes half of its time."""
    if importlib.util.find_spec("triton") is None:
        return
    from triton.runtime.interpreter import GridExecutor, InterpretedFunction

    launch, call, patched = GridExecutor.__call__, InterpretedFunction.__call__, set()

    def launch_afresh(executor, *args, **kwargs):
        patched.clear()
        return launch(executor, *args, **kwargs)

    def call_patching_once(function, *args, **kwargs):
        if function.fn.__module__ in patched:
            return function.rewrite()(*args, **kwargs)
        patched.add(function.fn.__module__)
        return call(function, *args, **kwargs)

    GridExecutor.__call__ = launch_afresh
    InterpretedFunction.__call__ = call_patching_once


HAS_GPU = torch.cuda.is_available() and importlib.util.find_spec("cupy") is not None
NO_GPU = "needs a CUDA GPU and CuPy" + (
    "; there is a driver, so ask `aebgpu info`" if shutil.which("nvidia-smi") else ""
)
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"
    mend_the_interpreter_of_triton_3_6()
    quicken_the_interpreter()

settings.register_profile(
    "quick",
    max_examples=20,
    deadline=None,
    derandomize=True,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("quick")
torch.set_num_threads(1)  # the tests run side by side


def pytest_addoption(parser):
    parser.addoption("--pretend-gpu", action="store_true", help="run every test as if the machine had a GPU")
    parser.addoption("--exhaustive", action="store_true", help="add the tests marked so, as CI does")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--exhaustive"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("exhaustive")])
        items[:] = [item for item in items if not item.get_closest_marker("exhaustive")]
    for item in items:
        if item.get_closest_marker("gpu") or "gpu" in getattr(item, "fixturenames", ()):
            item.add_marker(pytest.mark.filterwarnings("error:aebgpu is"))  # falling back would pass for the kernel


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        if not HAS_GPU:
            pytest.skip(NO_GPU)
        torch.cuda.empty_cache()  # some of these ask how much memory is free


@pytest.fixture
def pretend_gpu(monkeypatch):
    """Two GPUs that raise where real ones would or might go wrong, and count waits, launches and memory.

    `tests.emulation.pretend.PretendGPU` has the details.
    """
    if HAS_GPU:
        pytest.skip("the pretend GPU is for machines without a real one")
    pytest.importorskip("triton")
    from tests.emulation.pretend import PretendGPU

    with PretendGPU(monkeypatch).installed() as gpu:
        yield gpu


@pytest.fixture(autouse=True)
def _pretend_gpu_if_asked(request):
    if request.config.getoption("--pretend-gpu") and "use_backend" not in request.fixturenames:
        request.getfixturevalue("pretend_gpu").attract_all_work()


@pytest.fixture
def gpu(request):
    """The real GPU's device, or else a pretend one that runs the real kernels after their self-checks."""
    if HAS_GPU:
        return torch.device("cuda", torch.cuda.current_device())
    pretend = request.getfixturevalue("pretend_gpu")
    pretend.use_real_kernels(self_checks=True)
    return pretend.device


@pytest.fixture
def use_backend(monkeypatch):
    """`use_backend("cuda", "triton")` makes operations run those kernels, and returns the device to put tensors on.

    Without a GPU that is the CPU: the CUDA kernels' PTX is emulated and Triton is interpreted.
    `use_backend("torch")` leaves only the definitions.
    """

    def use(*names):
        on_gpu = HAS_GPU and bool({"cuda", "triton"} & set(names))
        if "triton" in names:
            pytest.importorskip("triton")
        monkeypatch.setattr(backend, "serves", lambda name, _device: name in names)
        monkeypatch.setattr(selfcheck, "failure", lambda *_: None)  # a wrong kernel must fail its test, not fall back
        if not HAS_GPU:
            monkeypatch.setattr(backend, "missing_library", lambda _name: None)
            monkeypatch.setattr(runtime, "launch", ptx.launch)
            monkeypatch.setattr(
                runtime, "shared_memory_limit", lambda _device: cards.H100.shared_memory_per_block_optin
            )
            ptx.follow_visits(monkeypatch)
        return torch.device("cuda" if on_gpu else "cpu")

    return use


@pytest.fixture
def poisoned_memory():
    """Make `torch.empty` hand out NaN, so that an element that no kernel writes shows."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def reduced_precision():
    """`with reduced_precision("high")` allows tf32, and "medium" bfloat16 too."""

    @contextlib.contextmanager
    def allowed(precision):
        torch.set_float32_matmul_precision(precision)
        try:
            yield
        finally:
            torch.set_float32_matmul_precision("highest")

    return allowed


@pytest.fixture
def small_chunks(monkeypatch):
    """A few thousand rows then train a chunk at a time."""
    monkeypatch.setattr("aebgpu.pbp.training.feed.CHUNK_NUMBERS", 2**17)
    monkeypatch.setattr("aebgpu.pbp.training.feed._RUN_NUMBERS", 32)


@pytest.fixture
def public_files():
    """The folder of public data that some checks read: `data/` is a data set cache, and `files/` has raw tables."""
    folder = os.environ.get("AEBGPU_TEST_FILES")
    if not folder:
        pytest.skip("needs public data sets: set AEBGPU_TEST_FILES")
    return Path(folder)
