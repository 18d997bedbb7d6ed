"""A fitted model as an ONNX graph: nodes that read the caller's columns, and then the traced forward pass."""

import json
import numbers
import os
from typing import Any

import numpy as np

import aebgpu
from aebgpu.files import replacing
from aebgpu.pbp.inputs import patterns
from aebgpu.pbp.inputs.categories import UNSEEN, Category
from aebgpu.pbp.inputs.columns import Columns
from aebgpu.pbp.inputs.kinds import Column, Date, Duration, LeftOut, Number, TimeOfDay
from aebgpu.pbp.model import Model

try:
    import onnx
    from onnx import TensorProto, helper, numpy_helper

    from aebgpu.pbp.estimators.tracing import OPSET, RESULT, traced
except ModuleNotFoundError as error:
    raise ImportError(f"Exporting needs {error.name}. Install it with: pip install 'aebgpu[onnx]'") from error

_IR_VERSION = 9  # the oldest that has the opset
_INSIDE = "aebgpu/"  # begins every name but those of the inputs and the outputs
_MATRIX = "X"
_ROWS = "rows"
_BLOCK_ROWS = 256
_UNITS = {Date: "days since 1970-01-01 UTC", Duration: "seconds", TimeOfDay: "share of the day"}


def export(model: Model, path: str | os.PathLike[str], level: float = 0.9) -> None:
    """Write `model` to `path`, as `PBPEstimator.export` describes."""
    if not (isinstance(level, numbers.Real) and 0 < level < 1):
        raise ValueError(f"level must lie strictly between 0 and 1, not {level!r}.")
    with replacing(path) as file:  # first, so that a bad path fails at once
        file.write(_assembled(model, float(level)).SerializeToString())


def _assembled(model: Model, level: float) -> onnx.ModelProto:
    graph = _Graph(traced(model, level))
    columns = model.columns
    typed = columns.typed or tuple(map(Number, columns.names))
    if columns.named or not columns.all_numbers:
        input_of = _input_names(columns, reserved={output.name for output in graph.outputs})
        own = graph.read_columns({input_of[column.name]: column for column in columns.used})
    else:
        input_of = dict.fromkeys(columns.names, _MATRIX)
        own = graph.read_matrix(columns)

    whole = helper.make_model(
        graph.finished(own),
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=_IR_VERSION,
        producer_name="aebgpu",
        producer_version=aebgpu.__version__,
    )
    facts = {"columns": [_facts(column, input_of) for column in typed], **model.likelihood.exported_facts(level)}
    helper.set_model_props(whole, {key: json.dumps(value, default=str) for key, value in facts.items()})
    onnx.checker.check_model(whole)
    return whole


def _input_names(columns: Columns, reserved: set[str]) -> dict[str, str]:
    """A column's own name, unless an output has it or it is empty. Then it gets underscores until it is free."""
    names = {column.name: column.name for column in columns.used}
    for clashing in sorted(names.keys() & {"", *reserved}):
        name = clashing + "_"
        while name in columns.names:
            name += "_"
        names[clashing] = name
    return names


def _facts(column: Column, input_of: dict[str, str]) -> dict[str, Any]:
    facts: dict[str, Any] = {"name": column.name, "kind": column.kind}
    if isinstance(column, LeftOut):
        return facts | {"reason": column.reason}
    facts["input"] = input_of[column.name]
    if isinstance(column, Category):
        facts |= {"categories": column.names, "keeps_case": column.keeps_case}
    if type(column) in _UNITS:
        facts["unit"] = _UNITS[type(column)]
    return facts


class _Graph:
    """What surrounds the forward pass. The `read` methods do what `Columns.read` does, and name their result."""

    def __init__(self, forward: onnx.GraphProto) -> None:
        self.outputs = [helper.make_value_info(each.name.removeprefix(RESULT), each.type) for each in forward.output]
        self._forward = forward
        self._inputs = list[onnx.ValueInfoProto]()
        self._nodes = list[onnx.NodeProto]()
        self._constants = list[TensorProto]()

    def read_matrix(self, columns: Columns) -> str:
        self._inputs.append(helper.make_tensor_value_info(_MATRIX, TensorProto.DOUBLE, [_ROWS, columns.count]))
        used = columns.read(np.arange(columns.count)[None])[0]
        return self._node("Gather", _MATRIX, self._constant(used), axis=1)

    def read_columns(self, by_input: dict[str, Column]) -> str:
        own = []
        for name, column in by_input.items():
            dtype = TensorProto.STRING if isinstance(column, Category) else TensorProto.DOUBLE
            self._inputs.append(helper.make_tensor_value_info(name, dtype, [_ROWS]))
            own.append(self._places(name, column) if isinstance(column, Category) else name)
        axis = self._constant([1])
        return self._node("Concat", *(self._node("Unsqueeze", each, axis) for each in own), axis=1)

    def finished(self, own: str) -> onnx.GraphProto:
        """The forward pass runs on a block of rows at a time, so that its memory does not grow with them."""
        _tuck_in(self._forward)
        rows = self._node("Shape", own, end=1)
        by_block = [f"{_INSIDE}blocks/{output.name}" for output in self.outputs]
        blocks = self._blocks(own, rows)
        self._nodes.append(helper.make_node("Scan", [blocks], by_block, body=self._forward, num_scan_inputs=1))

        for output, parts in zip(self.outputs, by_block, strict=True):
            row_shape = [dim.dim_value for dim in output.type.tensor_type.shape.dim[1:]]
            joined = self._node("Reshape", parts, self._constant([-1, *row_shape]))
            self._nodes.append(helper.make_node("Slice", [joined, self._constant([0]), rows], [output.name]))
            output.type.tensor_type.shape.dim[0].dim_param = _ROWS
        return helper.make_graph(self._nodes, "aebgpu", self._inputs, self.outputs, self._constants)

    def _blocks(self, own: str, rows: str) -> str:
        """(blocks, rows of one, columns): at least one block, all of one size, filled up with rows of gaps."""
        one = self._constant([1])
        count = self._node("Add", self._node("Div", rows, self._constant([_BLOCK_ROWS])), one)
        size = self._node("Add", self._node("Div", rows, count), one)
        missing = self._node("Sub", self._node("Mul", count, size), rows)
        at_the_end = self._node("Mul", missing, self._constant([0, 0, 1, 0]))
        padded = self._node("Pad", own, at_the_end, self._constant(np.nan))
        return self._node("Reshape", padded, self._node("Concat", count, size, self._constant([-1]), axis=0))

    def _places(self, text: str, column: Category) -> str:
        total = self._constant(float(UNSEEN))
        zero = self._constant(0.0)
        for pattern, weight in patterns.terms(column):
            matches = self._node("RegexFullMatch", text, pattern=pattern)
            total = self._node("Add", total, self._node("Where", matches, self._constant(float(weight)), zero))
        return total

    def _node(self, kind: str, *inputs: str, **attributes: Any) -> str:
        output = f"{_INSIDE}node/{len(self._nodes)}"
        self._nodes.append(helper.make_node(kind, inputs, [output], **attributes))
        return output

    def _constant(self, value: Any) -> str:
        name = f"{_INSIDE}constant/{len(self._constants)}"
        self._constants.append(numpy_helper.from_array(np.array(value), name))
        return name


def _tuck_in(graph: onnx.GraphProto) -> None:
    """Keep its names apart from the columns', and drop torch's notes, which hold the paths of this machine's files."""
    graph.ClearField("value_info")
    values = *graph.input, *graph.output, *graph.initializer
    for value in values:
        value.name = _INSIDE + value.name
    for part in (graph, *values, *graph.node):
        part.ClearField("metadata_props")
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [name and _INSIDE + name for name in names]
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _tuck_in(attribute.g)
