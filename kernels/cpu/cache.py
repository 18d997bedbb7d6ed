"""The disk cache of compiled kernels. Whatever goes wrong with it costs a compilation and nothing more.

Numba's own cache raises on a full disk, runs damaged code, and overlooks changes in the files that a kernel imports.
"""

import contextlib
import hashlib
import inspect
import pickle
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba.core import serialize
from numba.core.caching import CompileResultCacheImpl, NullCache
from numba.core.runtime import rtsys

from aebgpu.kernels.compiling import announce

_FOLDER = Path(__file__).parent
_SOURCES = sorted([*_FOLDER.parent.glob("*.py"), *_FOLDER.glob("*.py")])
_VERSION = hashlib.sha256(b"".join([numba.__version__.encode(), *map(Path.read_bytes, _SOURCES)])).digest()
_CHECKSUM_BYTES = 32


class NoCache(NullCache):
    def load_overload(self, signature: Any, context: Any) -> Any:
        """Numba compiles when this gives nothing."""
        announce()


class DiskCache(NoCache):
    """One file for each signature and processor, in the folder that Numba chooses: a checksum, then the code."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._format = CompileResultCacheImpl(function)
        self._source = Path(inspect.getfile(function))

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            path = self._path(signature, context)
            content = path.read_bytes()
            code = content[_CHECKSUM_BYTES:]
            if content[:_CHECKSUM_BYTES] != self._checksum(path, code):
                return super().load_overload(signature, context)
        except OSError:
            return super().load_overload(signature, context)
        rtsys.initialize(context)  # all that compiled code needs; the rest of the compiler takes 0.2 s to start
        return self._format.rebuild(context, pickle.loads(code))

    def save_overload(self, signature: Any, compiled: Any) -> None:
        if not self._format.check_cachable(compiled):
            return
        code = serialize.dumps(self._format.reduce(compiled))
        path = self._path(signature, compiled.target_context)
        draft = path.with_name(uuid.uuid4().hex)
        with contextlib.suppress(OSError):
            try:
                draft.write_bytes(self._checksum(path, code) + code)
                draft.replace(path)
            finally:
                draft.unlink(missing_ok=True)

    def _path(self, signature: Any, context: Any) -> Path:
        variant = repr((signature, context.codegen().magic_tuple()))
        name = f"{self._format.filename_base}.{hashlib.sha256(variant.encode()).hexdigest()[:16]}.nbc"
        return Path(self._format.locator.get_cache_path(), name)

    def _checksum(self, path: Path, code: bytes) -> bytes:
        """It covers the sources too, so a stale file fails as a damaged one does."""
        return hashlib.sha256(_VERSION + self._source.read_bytes() + path.name.encode() + code).digest()
