"""The caller's arrays: taking them in, reading them a block at a time, and giving back the same kind."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from sklearn.utils import check_array
from torch import Tensor

Array = np.ndarray | Tensor
Index = slice | np.ndarray
_WIDEST_FRAME = 512  # pandas takes time for each column of each block of rows


class Frame:
    """A pandas DataFrame of numbers, converted a few rows at a time so that it is never copied whole."""

    dtype = np.dtype(np.float64)

    def __init__(self, frame: Any) -> None:
        self._frame, self.shape = frame, frame.shape

    def __len__(self) -> int:
        return len(self._frame)

    def __getitem__(self, index: Index) -> np.ndarray:
        return self._frame.iloc[index].to_numpy(self.dtype, na_value=np.nan)


Table = Array | Frame


def _library(value: Any) -> str:
    return type(value).__module__.partition(".")[0]


def is_cupy(value: Any) -> bool:
    return _library(value) == "cupy"


def as_table(X: Any) -> Table:
    narrow_frame = _library(X) == "pandas" and X.ndim == 2 and X.size and X.shape[1] <= _WIDEST_FRAME
    return Frame(X) if narrow_frame and all(dtype.kind in "biuf" for dtype in X.dtypes) else as_array(X, "X")


def as_array(value: Any, name: str, ranks: tuple[int, ...] = (2,)) -> Array:
    """`value` as an array or a tensor of numbers with one of the given ranks, copied only if need be."""
    if is_cupy(value):
        # A tensor cannot have negative strides.
        value = torch.from_dlpack(value.copy() if min(value.strides, default=0) < 0 else value)
    if isinstance(value, Tensor):
        if value.is_complex() or value.layout != torch.strided:
            raise ValueError(f"{name} must be a dense tensor of real numbers, not {value.layout} of {value.dtype}.")
    elif not (type(value) is np.ndarray and value.dtype.kind == "f" and value.ndim in ranks and value.size):
        if np.ma.is_masked(value):
            raise ValueError(f"{name} has masked values. Impute them, or drop their rows.")
        value = check_array(value, ensure_all_finite=False, ensure_2d=ranks == (2,), input_name=name)
        if value.dtype == object:
            value = np.asarray(value, np.float64)
        elif value.dtype.kind not in "biuf":
            raise ValueError(f"{name} holds {value.dtype}, not numbers. Convert it first.")
    if value.ndim not in ranks or 0 in value.shape:
        dimensions = " or ".join(map(str, ranks))
        raise ValueError(
            f"{name} has shape {tuple(value.shape)}, but needs {dimensions} dimensions, none of them empty."
        )
    return value


def on_host(value: Any) -> Any:
    """A torch or CuPy array as a NumPy array, and anything else as it is."""
    if isinstance(value, Tensor):
        return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    return value.get() if is_cupy(value) else value


def is_memory_mapped(array: Any) -> bool:
    return array is not None and (isinstance(array, np.memmap) or is_memory_mapped(getattr(array, "base", None)))


def blocks(rows: int, size: int, device: torch.device) -> Iterator[slice]:
    """Runs of rows of `size` numbers each: small enough for a CPU's cache, or large enough to fill a GPU."""
    step = max(2 ** (25 if device.type == "cuda" else 19) // size, 1)
    return (slice(start, min(start + step, rows)) for start in range(0, rows, step))


def take(array: Table, index: Index, device: torch.device) -> Tensor:
    """Some rows as a contiguous float32 or float64 tensor, which may share the caller's memory."""
    if isinstance(array, Tensor):
        block = array.detach()[index]
        return block.to(device, torch.float32 if block.dtype == torch.float32 else torch.float64).contiguous()
    rows = np.asarray(array[index])
    return torch.from_numpy(
        np.require(rows, np.float32 if np.can_cast(rows.dtype, np.float32) else np.float64, ["C", "A", "W"])
    ).to(device)


def read(array: Table, index: Index, device: torch.device, name: str) -> Tensor:
    """Some rows as a float64 tensor of our own, checked to have finite squares."""
    block = take(array, index, device).to(torch.float64, copy=True)
    if not np.isfinite(block.view(-1).dot(block.view(-1)).item()):
        raise unusable(block, index, name)
    return block


def unusable(block: Tensor, index: Index, name: str) -> ValueError:
    """The error that names the worst value among the rows at `index`."""
    worst = int(block.abs().nan_to_num(torch.inf, torch.inf).argmax())
    (row, column), value = divmod(worst, block[0].numel()), block.flatten()[worst].item()
    what = "NaN" if np.isnan(value) else "infinity" if np.isinf(value) else f"a value too large to use, {value:g},"
    return ValueError(
        f"{name} contains {what} in row {index.start + row if isinstance(index, slice) else index[row]}, column "
        f"{column} (counting from 0). Drop that row or fill the value in, for instance with "
        "sklearn.impute.SimpleImputer."
    )


class Kind(NamedTuple):
    """How to give results back: as NumPy arrays, or as the caller's kind of device array."""

    device: torch.device | None = None
    dtype: torch.dtype = torch.float64
    cupy: bool = False

    @classmethod
    def of(cls, given: Any, array: Table) -> "Kind":
        if not isinstance(array, Tensor):
            return cls()
        return cls(array.device, torch.float32 if array.dtype == torch.float32 else torch.float64, is_cupy(given))

    def give(self, result: Tensor) -> Any:
        result = result.to(self.device or "cpu", self.dtype if result.is_floating_point() else result.dtype)
        if self.cupy:
            import cupy

            return cupy.from_dlpack(result.contiguous())
        return result.numpy() if self.device is None else result
