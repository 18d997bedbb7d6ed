"""CuPy's and Triton's real compilers and launchers, on a pretend GPU whose driver runs nothing.

They need a process of their own: the mock must be in place before CuPy loads, and Triton must not be interpreted.
"""

import ctypes
import os
import pickle
import pkgutil
import shutil
import subprocess
import sys
import tempfile
from ctypes import c_char_p, c_int, c_ssize_t, c_uint, c_void_p, py_object
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

_DEFAULT_SHARED_BYTES = 48 * 1024
_MAJOR, _MINOR = 75, 76  # cudaDevAttrComputeCapability...


class Launch(NamedTuple):
    name: str
    device: int
    blocks: int
    threads: int
    shared_bytes: int
    stream: int
    first_arguments: tuple[int, ...] = ()
    """The bits of CuPy's."""


def run_over_mock_driver(scenario, **environment):
    """The result of `scenario(gpu, launches)`, a function of a test module, with a `PretendGPU` and a growing list."""
    pytest.importorskip("triton")
    if not shutil.which("gcc"):
        pytest.skip("the mock driver needs gcc")
    with tempfile.TemporaryDirectory() as folder:
        source = Path(__file__).with_name("libcuda.c")
        build = ["gcc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", source, "-o", f"{folder}/libcuda.so.1"]
        subprocess.run(build, check=True)
        child = subprocess.run(
            [sys.executable, "-m", __name__, f"{scenario.__module__}:{scenario.__name__}", folder],
            capture_output=True,
            text=True,
            cwd=Path(__file__).parents[2],
            env=os.environ | {"TRITON_INTERPRET": "0", "TRITON_LIBCUDA_PATH": folder} | environment,
        )
        assert child.returncode == 0, child.stderr
        return pickle.loads(Path(folder, "result").read_bytes())


def _mock_tritons_driver(gpu, launches, folder):
    library = ctypes.CDLL(f"{folder}/libcuda.so.1", ctypes.RTLD_GLOBAL)

    @ctypes.CFUNCTYPE(None, c_char_p, c_uint, c_uint, c_uint, c_void_p)
    def on_launch(name, *sizes_and_stream):
        launches.append(Launch(name.decode(), gpu.numbered().index, *sizes_and_stream))

    c_int.in_dll(library, "shared_bytes").value = gpu.card.shared_memory_per_block_optin
    c_void_p.in_dll(library, "on_launch").value = ctypes.cast(on_launch, c_void_p).value
    return [on_launch]


def _mock_cupys_driver(gpu, launches):
    """CuPy links the runtime statically, so the mock replaces its own wrappers, in Cython's table of exports."""
    from cupy_backends.cuda.api import driver, runtime

    functions = [None]
    allowed_shared_bytes = {}

    def set_device(index):
        gpu.contexts.add(index)
        gpu.exchange_device(index)

    def get_function(_module, name):
        functions.append(name)
        return len(functions) - 1

    def launch(function, blocks, _y, _z, threads, _thread_y, _thread_z, shared_bytes, stream, arguments, _extra):
        allowed = allowed_shared_bytes.get(function, _DEFAULT_SHARED_BYTES)
        name = functions[function] if shared_bytes <= allowed else "one that the driver refuses"
        first = tuple(each.contents.value for each in ctypes.cast(arguments, _ARGUMENTS).contents)
        launches.append(Launch(name, gpu.numbered().index, blocks, threads, shared_bytes, stream, first))

    def attribute(which, _device):
        return {_MAJOR: gpu.card.major, _MINOR: gpu.card.minor}.get(which, 0)

    def allowed(_which, function):
        return allowed_shared_bytes.get(function, _DEFAULT_SHARED_BYTES)

    def allow(function, _which, value):
        allowed_shared_bytes[function] = value

    handle = c_ssize_t
    return [
        _replace(runtime, "getDevice", lambda: gpu.numbered().index, c_int),
        _replace(runtime, "getDeviceCount", lambda: 2, c_int),
        _replace(runtime, "setDevice", set_device, py_object, c_int),
        _replace(runtime, "_ensure_context", lambda: None, py_object),
        _replace(runtime, "deviceGetAttribute", attribute, c_int, c_int, c_int),
        _replace(driver, "moduleLoadData", lambda _image: 1, handle, py_object),
        _replace(driver, "moduleUnload", lambda _module: None, py_object, handle),
        _replace(driver, "moduleGetFunction", get_function, handle, handle, py_object),
        _replace(driver, "funcGetAttribute", allowed, c_int, c_int, handle),
        _replace(driver, "funcSetAttribute", allow, py_object, handle, c_int, c_int),
        _replace(driver, "launchKernel", launch, py_object, handle, *[c_uint] * 7, handle, handle, handle),
    ]


_ARGUMENTS = ctypes.POINTER(ctypes.POINTER(ctypes.c_uint64) * 5)  # every kernel has as many


def _replace(module, name, function, *types):
    """Returns what must stay alive."""
    get_name = ctypes.PYFUNCTYPE(c_void_p, py_object)(("PyCapsule_GetName", ctypes.pythonapi))
    new_capsule = ctypes.PYFUNCTYPE(py_object, c_void_p, c_void_p, c_void_p)(("PyCapsule_New", ctypes.pythonapi))
    original = module.__pyx_capi__[name]
    callback = ctypes.PYFUNCTYPE(*types)(function)
    module.__pyx_capi__[name] = new_capsule(ctypes.cast(callback, c_void_p), get_name(original), None)
    return original, callback


def _serve(scenario, folder):
    from tests.emulation.pretend import PretendGPU  # it needs Triton

    gpu = PretendGPU(pytest.MonkeyPatch())
    torch._C._cuda_getCurrentRawStream = lambda index: gpu.current_stream(index).cuda_stream  # what Triton asks
    launches = []
    callbacks = _mock_tritons_driver(gpu, launches, folder)
    if find_spec("cupy"):
        callbacks += _mock_cupys_driver(gpu, launches)
    with gpu.installed(real_launchers=True):
        Path(folder, "result").write_bytes(pickle.dumps(pkgutil.resolve_name(scenario)(gpu, launches)))
    os._exit(0)  # CuPy would unload its modules after the callbacks are gone


if __name__ == "__main__":
    pkgutil.resolve_name("tests.emulation.driver:_serve")(*sys.argv[1:])  # so that a Launch pickles under this name
