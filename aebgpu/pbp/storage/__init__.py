"""The model file."""

from aebgpu.pbp.storage.file import Contents, FilePath, as_json, damaged, read, write

__all__ = ["Contents", "FilePath", "as_json", "damaged", "read", "write"]
