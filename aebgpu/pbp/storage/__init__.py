"""The model file."""

from aebgpu.pbp.storage.fields import defined
from aebgpu.pbp.storage.file import Contents, FilePath, as_json, damaged, read, write

__all__ = ["Contents", "FilePath", "as_json", "damaged", "defined", "read", "write"]
