"""Numba's type for a vector of float32 lanes, its operators, and the helpers that its intrinsics are written with.

A number among the operands stands for itself in every lane.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils, config
from numba.core.codegen import get_host_cpu_features
from numba.extending import lower_builtin, models, register_model, type_callable

_FEATURES = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
LANES = 16 if "+avx512f" in _FEATURES.split(",") else 8
FLOATS = ir.VectorType(ir.FloatType(), LANES)
INTS = ir.VectorType(ir.IntType(32), LANES)
_FLAGS = ("contract", "nsz")


class _Lanes(types.Type):
    def __init__(self, name: str) -> None:
        super().__init__(f"{name}x{LANES}")


vector = _Lanes("float32")
mask = _Lanes("bool")
floats = types.CPointer(types.float32)


@register_model(_Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, FLOATS if kind == vector else ir.VectorType(ir.IntType(1), LANES))


def shuffle(builder: Any, a: Any, b: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(a, b, ir.Constant(INTS, lanes))


def broadcast(builder: Any, value: Any) -> Any:
    lanes = builder.insert_element(ir.Constant(ir.VectorType(value.type, LANES), None), value, ir.IntType(32)(0))
    return shuffle(builder, lanes, lanes, [0] * LANES)


def larger(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", a, b), b, a)


def vector_at(builder: Any, at: Any, index: int = 0) -> Any:
    return builder.gep(builder.bitcast(at, FLOATS.as_pointer()), [ir.IntType(32)(index)])


def _operands(context: Any, builder: Any, signature: Any, values: Any) -> list[Any]:
    def widen(value: Any, kind: Any) -> Any:
        if not isinstance(kind, types.Number):
            return value
        return broadcast(builder, context.cast(builder, value, kind, types.float32))

    return [widen(value, kind) for value, kind in zip(values, signature.args, strict=True)]


def call_llvm(builder: Any, name: str, result: Any, *values: Any) -> Any:
    kind = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}"), values)


def lanewise(result: Any, emit: Callable[..., Any], *kinds: Any) -> tuple[Any, Callable[..., Any]]:
    """What an intrinsic returns, for an `emit(builder, *operands)` that gets each number as a vector."""
    return result(*kinds), lambda context, builder, *call: emit(builder, *_operands(context, builder, *call))


def _operator(symbols: list[Any], result: Any, emit: Callable[..., Any]) -> None:
    for symbol in symbols:
        type_callable(symbol)(lambda _: lambda left, right: result if vector in (left, right) else None)
        for kinds in ((_Lanes, _Lanes), (_Lanes, types.Number), (types.Number, _Lanes)):
            lower_builtin(symbol, *kinds)(lanewise(result, emit)[1])


_operator([operator.add, operator.iadd], vector, lambda builder, a, b: builder.fadd(a, b, flags=_FLAGS))
_operator([operator.sub, operator.isub], vector, lambda builder, a, b: builder.fsub(a, b, flags=_FLAGS))
_operator([operator.mul, operator.imul], vector, lambda builder, a, b: builder.fmul(a, b, flags=_FLAGS))
_operator([operator.truediv], vector, lambda builder, a, b: builder.fdiv(a, b, flags=_FLAGS))
_operator([operator.gt], mask, lambda builder, a, b: builder.fcmp_ordered(">", a, b))
_operator([operator.lt], mask, lambda builder, a, b: builder.fcmp_ordered("<", a, b))
_operator([operator.ne], mask, lambda builder, a, b: builder.fcmp_unordered("!=", a, b))

type_callable(operator.add)(lambda _: lambda at, step: at if at == floats and step in types.integer_domain else None)
lower_builtin(operator.add, types.CPointer, types.Integer)(lambda _c, builder, _s, at: builder.gep(at[0], [at[1]]))
