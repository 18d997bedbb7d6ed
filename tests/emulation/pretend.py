"""A pretend GPU, which the `pretend_gpu` fixture installs."""

import collections
import contextlib
import functools
import importlib
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import torch
from triton.runtime.jit import KernelInterface

from aebgpu.kernels.cuda import runtime
from aebgpu.kernels.stack import Visits
from aebgpu.kernels.triton import minibatch, tiles
from aebgpu.ops import backend, cost, selfcheck
from aebgpu.pbp.threads import side_stream
from tests.emulation import cards, ptx, tensors
from tests.emulation.streams import Event, Stream

_ROOT = str(Path(__file__).parents[2])
_HOST_ARGUMENTS = {"sweep": 3, "minibatch": 3}  # the stops and the batches, which these take on the CPU


class _Thread(threading.local):
    def __init__(self):
        self.index = 0
        self.streams = {}
        self.graph = None


class PretendGPU:
    """`torch.cuda` sees two cards. Their tensors lie in host memory, but as on a GPU these raise:

    - mixing devices, `.numpy()`, and giving a kernel a tensor that is not on the current device;
    - using a tensor on two streams, or freeing one that another stream uses, without a wait between;
    - waiting or allocating while a graph is captured, and asking for more memory than `card` has.

    Products round to tf32 where torch allows it.

    The estimators' kernels are Numba's, on the device's memory, and the self-checks are skipped, until
    `use_real_kernels()`. A test may replace `card`, and clear or reset the counts.
    """

    device = torch.device("cuda", 0)

    def __init__(self, monkeypatch):
        self.card = cards.H100
        self.waits = collections.Counter()
        """How often the host has waited for the GPU, by the file and line that made it."""
        self.launches = collections.Counter()
        """By the kernel's name, and "capture" and "replay" for graphs."""
        self.operators = 0
        """How many of torch's own operators have run on it, other than views."""
        self.contexts = set()
        """The indices of the cards that have been used."""
        self.has_started_driver = False
        """After which CUDA fails in a forked child."""
        self.allocated_bytes = 0
        self.peak_bytes = 0
        self.finished = collections.Counter()
        """How much of each stream's work the host has waited for."""
        self._monkeypatch = monkeypatch
        self._thread = _Thread()
        self._default_streams = [Stream(self, torch.device("cuda", index)) for index in range(2)]
        self._streams = list(self._default_streams)
        self._real_kernels = False
        self._real_failure = selfcheck.failure
        self._waiting_is_an_error = False

    def use_real_kernels(self, self_checks=False):
        """Run the CUDA kernels' PTX, and the Triton kernels in their interpreter. That is far slower."""
        self._real_kernels = True
        if self_checks:
            self._monkeypatch.setattr(selfcheck, "failure", self._real_failure)

    def attract_all_work(self):
        """Make `device="auto"` expect the GPU to be quicker, however small the work."""
        self._monkeypatch.setattr(cost, "gpu_is_quicker", lambda _work: True)

    def limit_memory(self, free_bytes):
        self.card = self.card._replace(total_memory=self.allocated_bytes + free_bytes)

    @contextlib.contextmanager
    def installed(self, real_launchers=False):
        """`real_launchers` need the mock driver of `driver.py`."""
        patch = self._monkeypatch.setattr
        for name, value in self._cuda_functions().items():
            patch(torch.cuda, name, value)
        for name, value in tensors.tensor_attributes(self).items():
            patch(torch.Tensor, name, value)
        patch(threading.Thread, "run", self._in_modes(threading.Thread.run))
        patch(selfcheck, "_verdicts", {})
        for cached in ("warn_once", "missing_library"):
            patch(backend, cached, functools.cache(getattr(backend, cached).__wrapped__))
        if not real_launchers:
            self._stand_in_for_launchers()
        try:
            with tensors.modes(self):
                yield self
        finally:
            minibatch.release_memory()
            tiles.card.cache_clear()
            side_stream.cache_clear()

    # What `tensors` and `streams` ask of it.

    def numbered(self, device=None):
        if not isinstance(device, int | None):
            device = torch.device(device).index
        index = self._thread.index if device is None else device
        if index >= len(self._default_streams):
            raise RuntimeError("CUDA error: invalid device ordinal")
        return torch.device("cuda", index)

    def default_stream(self, device=None):
        return self._default_streams[self.numbered(device).index]

    def current_stream(self, device=None):
        index = self.numbered(device).index
        self.contexts.add(index)
        return self._thread.streams.get(index, self._default_streams[index])

    def wait_for(self, *streams):
        self.refuse_in_capture("waiting")
        if self._waiting_is_an_error:
            raise RuntimeError("called a synchronizing CUDA operation")
        self.waits[_caller()] += 1
        for stream in streams:
            stream.finish()

    def refuse_in_capture(self, what):
        if self._thread.graph is not None:
            raise RuntimeError(f"{what} is not permitted when a stream is capturing")

    # `torch.cuda`.

    def _cuda_functions(self):
        return {
            "is_available": self._start_driver,
            "is_initialized": lambda: bool(self.contexts),
            "_lazy_init": lambda: None,
            "device_count": lambda: len(self._default_streams),
            "current_device": lambda: self._thread.index,
            "set_device": lambda device: self.exchange_device(self.numbered(device).index),
            "_exchange_device": self.exchange_device,
            "_maybe_exchange_device": self.exchange_device,
            "get_device_properties": lambda device=None: self.card,
            "get_device_name": lambda device=None: self.card.name,
            "get_device_capability": lambda device=None: (self.card.major, self.card.minor),
            "is_bf16_supported": lambda including_emulation=True: True,
            "Stream": self._new_stream,
            "Event": lambda **_options: Event(self),
            "CUDAGraph": self._new_graph,
            "stream": self._on_stream,
            "current_stream": self.current_stream,
            "default_stream": self.default_stream,
            "is_current_stream_capturing": lambda: self._thread.graph is not None,
            "synchronize": lambda device=None: self.wait_for(*self._streams),
            "set_sync_debug_mode": lambda mode: setattr(self, "_waiting_is_an_error", mode == "error"),
            "mem_get_info": lambda device=None: (self.card.total_memory - self.allocated_bytes, self.card.total_memory),
            "memory_allocated": lambda device=None: self.allocated_bytes,
            "memory_reserved": lambda device=None: self.allocated_bytes,
            "max_memory_allocated": lambda device=None: self.peak_bytes,
            "reset_peak_memory_stats": lambda device=None: setattr(self, "peak_bytes", self.allocated_bytes),
            "empty_cache": lambda: None,
        }

    def _start_driver(self):
        self.has_started_driver = True
        return True

    def exchange_device(self, index):
        if index < 0:
            return -1
        before = self._thread.index
        self._thread.index = index
        return before

    def _new_stream(self, device=None, priority=0):
        self._streams.append(stream := Stream(self, self.numbered(device)))
        return stream

    @contextlib.contextmanager
    def _on_stream(self, stream):
        if stream is None:
            yield
            return
        before = self._thread.streams
        self._thread.streams = before | {stream.device.index: stream}
        try:
            with torch.cuda.device(stream.device):
                yield
        finally:
            self._thread.streams = before

    def _new_graph(self):
        launches = []

        def capture_begin(**_options):
            assert self.current_stream() is not self.default_stream(), "the default stream cannot be captured"
            self.launches["capture"] += 1
            self._thread.graph = launches

        def replay():
            self.launches["replay"] += 1
            for launch in launches:
                launch()

        capture_end = functools.partial(setattr, self._thread, "graph", None)
        return SimpleNamespace(capture_begin=capture_begin, capture_end=capture_end, replay=replay)

    def _in_modes(self, run):
        def run_in_modes(thread):
            with tensors.modes(self):
                run(thread)

        return run_in_modes

    # Kernels.

    def _stand_in_for_launchers(self):
        patch = self._monkeypatch.setattr
        patch(selfcheck, "failure", lambda *_: None)
        patch(backend, "implementation", functools.partial(self._implementation, backend.implementation))
        patch(runtime, "launch", self._launch_cuda)
        patch(KernelInterface, "__getitem__", self._triton_launcher(KernelInterface.__getitem__))
        self._monkeypatch.setitem(sys.modules, "cupy", _module("cupy", __version__="14.0.0"))
        ptx.follow_visits(self._monkeypatch)

    def _launch(self, name, arguments, run):
        """A kernel is taken to read all its tensors, and to write those that it changes."""
        operands = [tensor for tensor in tensors.tensors_in(arguments) if tensor.numel()]
        for tensor in operands:
            if tensor.device != self.numbered():
                raise ValueError(f"{name} runs on {self.numbered()}, and cannot read a tensor on {tensor.device}")

        def launch():
            self.launches[name] += 1
            with tensors.on_host():
                before = [_contents(tensor) for tensor in operands]
                run()
                changed = [_contents(tensor) != old for tensor, old in zip(operands, before, strict=True)]
            for tensor, writes in zip(operands, changed, strict=True):
                tensors.use(self, tensor, writes)

        if self._thread.graph is None:
            launch()
        else:
            self._thread.graph.append(launch)

    def _launch_cuda(self, kernel, blocks, threads, *arguments, shared_bytes=0):
        options = {"shared_bytes": shared_bytes, "card": self.card}
        run = functools.partial(ptx.launch, kernel, blocks, threads, *arguments, **options)
        with torch.cuda.device_of(tensors.tensors_in(arguments)[0]):
            self._launch(kernel.name, arguments, run)

    def _triton_launcher(self, interpreted):
        def launcher(kernel, grid):
            def launch(*args, **kwargs):
                run = functools.partial(interpreted(kernel, grid), *args, **kwargs)
                self._launch(kernel.fn.__name__, (args, kwargs), _one_at_a_time(run))

            return launch

        return launcher

    def _implementation(self, real_implementation, operation, definition, like):
        name, kernels, _ = operation
        chosen = real_implementation(operation, definition, like)
        if self._real_kernels or chosen is definition or not like.is_cuda or "numba" not in kernels:
            return chosen
        numba_kernel = getattr(importlib.import_module(f"aebgpu.kernels.cpu.{name}"), name)

        def launch(*arguments):
            on_device = [each for index, each in enumerate(arguments) if index != _HOST_ARGUMENTS.get(name)]
            operands = [list(each.rows) if isinstance(each, Visits) else each for each in on_device]
            # A table of visits that is made now holds addresses on the host, and must not outlive this call.
            arguments = [Visits(each.rows) if isinstance(each, Visits) else each for each in arguments]
            with torch.cuda.device_of(like):
                self._launch(name, operands, functools.partial(numba_kernel, *arguments))

        return launch


_INTERPRETER = threading.Lock()


def _one_at_a_time(run):
    """Triton's interpreter keeps its state in globals."""

    def locked():
        with _INTERPRETER:
            run()

    return locked


def _contents(tensor):
    return hash(
        tensor.detach().flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy().tobytes()
    )


def _module(name, **attributes):
    module = type(sys)(name)
    vars(module).update(attributes, ndarray=type("ndarray", (), {}))  # other libraries look for its arrays
    return module


def _caller():
    frame = sys._getframe()
    while frame.f_back and not _is_under_test(frame.f_code.co_filename):
        frame = frame.f_back
    return f"{frame.f_code.co_filename.removeprefix(_ROOT + '/')}:{frame.f_lineno}"


def _is_under_test(filename):
    return filename.startswith(_ROOT) and "site-packages" not in filename and "emulation" not in filename
