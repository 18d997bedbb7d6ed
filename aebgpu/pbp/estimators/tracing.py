"""The forward pass, traced into ONNX's operators."""

import contextlib
import functools
import logging
import math
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
import torch
from onnx_ir.passes import common as passes
from onnxscript import opset20 as op
from onnxscript import optimizer
from torch import Tensor

from aebgpu.kernels.constants import MAX_RAW_VALUE, MILLS
from aebgpu.pbp.inputs.arrays import CPU
from aebgpu.pbp.model import Model
from aebgpu.pbp.records import map_tensors

OPSET = op.version
"""The first with RegexFullMatch."""
RESULT = "result/"
"""Begins each output's name, since torch may call one of its own values "mean"."""
_SHRINKING: list[Any] = [  # a server's time to start grows with the number of nodes
    optimizer.fold_constants,
    optimizer.remove_unused_nodes,
    passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
    passes.DeduplicateInitializersPass(),
    passes.CommonSubexpressionEliminationPass(),
]


def traced(model: Model, level: float) -> onnx.GraphProto:
    """From the own numbers (rows, used columns) to what the likelihood exports."""
    forward = _Forward(model, level).eval()
    width = len(model.columns.used) or model.columns.count
    example = torch.full((2, width), math.nan, dtype=torch.float64)  # only a gap suits every column
    with torch.no_grad(), _quiet():
        names = list(forward(example))  # this also fills the caches that depend on the tensors' values
        program = torch.onnx.export(
            torch.export.export(forward, (example,), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}], strict=False),
            output_names=[RESULT + name for name in names],
            opset_version=OPSET,
            custom_translation_table={
                torch.ops.aten.erfc.default: _erfc,
                torch.ops.aten.special_log_ndtr.default: _log_ndtr,
            },
            optimize=False,  # its rewrites take any small constant for zero
            verbose=False,
        )
        assert program is not None
        for shrink in _SHRINKING:
            shrink(program.model)
    return program.model_proto.graph


class _Forward(torch.nn.Module):
    def __init__(self, model: Model, level: float) -> None:
        super().__init__()
        self._model = map_tensors(model, lambda tensor: tensor.to(CPU))  # a copy, whose caches tracing may spoil
        self._level = level
        self._too_large = torch.tensor(MAX_RAW_VALUE, dtype=torch.float64)  # a Python number would export as float32

    def forward(self, own: Tensor) -> dict[str, Tensor]:
        """A graph cannot raise, so a row that Python would refuse gives NaN."""
        results = self._model.likelihood.exported(self._model(own), self._level)
        spoilt = torch.where(own.abs() >= self._too_large, math.nan, 0.0).sum(1).double()
        return {name: values + spoilt.view(-1, *[1] * (values.ndim - 1)) for name, values in results.items()}


def _erfc(x: Any, like: Any = None) -> Any:
    """ONNX has only erf, and 1 − erf has no digits left in the tail, from which quantiles near a bound come.

    With t = √2 |x|, the tail is 2 φ(t) times the Mills ratio, of which the kernels' polynomial is used.
    """
    constant = functools.partial(_constant, x if like is None else like)  # a value made here has no type yet
    one = constant(1)
    u = op.Reciprocal(op.Add(one, op.Mul(op.Abs(x), constant(math.sqrt(2) / 4))))
    *coefficients, highest = (constant(math.sqrt(2 / math.pi) * each) for each in MILLS)
    ratio = op.Mul(highest, u)
    for coefficient in reversed(coefficients):
        ratio = op.Mul(op.Add(ratio, coefficient), u)
    tail = op.Mul(ratio, op.Exp(op.Neg(op.Mul(x, x))))
    sign = op.Sign(x)
    return op.Add(op.Mul(sign, tail), op.Sub(one, sign))


def _log_ndtr(z: Any) -> Any:
    """The exporter's own overflows in the far tail. This gives −∞ there, and so a probability of zero."""
    return op.Log(op.Mul(_constant(z, 0.5), _erfc(op.Mul(z, _constant(z, -math.sqrt(0.5))), z)))


def _constant(like: Any, value: float) -> Any:
    return op.Constant(value=onnx.numpy_helper.from_array(np.array(value, like.dtype.numpy())))


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The exporter reports on its own internals, and on the absence of torchvision."""
    with warnings.catch_warnings(action="ignore"), contextlib.ExitStack() as restoring:
        for logger in map(logging.getLogger, ("torch.onnx", "onnxscript")):
            restoring.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        yield
