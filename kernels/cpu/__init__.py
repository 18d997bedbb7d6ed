"""Numba kernels.

A fork waits while another thread imports or compiles one, since the child would inherit locks that nobody releases.
"""

import importlib
import os
import sys
from typing import Any


def _compiler_lock() -> Any:
    return importlib.import_module("numba.core.compiler_lock").global_compiler_lock


def _pause_compiling() -> None:
    importlib.import_module(f"{__name__}.simd")  # Numba takes the lock as it starts, but in no later import
    _compiler_lock().acquire()
    for name in list(sys.modules):
        if name.startswith(__name__):
            importlib.import_module(name)  # returns once the module is whole


def _resume_compiling() -> None:
    _compiler_lock().release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_pause_compiling, after_in_parent=_resume_compiling, after_in_child=_resume_compiling)
