"""Record an ordinary network as a `torch.fx` graph, with what the graph alone would lose."""

import copy
import operator
from collections.abc import Callable
from functools import partialmethod
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import Module, functional


def trace(model: Module) -> fx.GraphModule:
    """The graph of a copy of `model`."""
    root = torch.nn.Sequential(model) if is_leaf(model) else model
    _refuse_hidden_behaviour(root)
    root = copy.deepcopy(root)
    try:
        return fx.GraphModule(root, _Tracer().trace(root), type(model).__name__)
    except (fx.proxy.TraceError, RuntimeError, TypeError) as error:
        raise ValueError(f"cannot convert {type(model).__name__}: torch.fx cannot trace it ({error})") from error


def is_leaf(module: Module) -> bool:
    return _Tracer().is_leaf_module(module, "")


def is_ours(module: Module) -> bool:
    return type(module).__module__.startswith(f"{__package__}.")


def writes_in_place(node: fx.Node, module: Module | None) -> bool:
    if type(module) is torch.nn.ReLU:
        return module.inplace
    if node.target is functional.relu:
        return bool(node.kwargs.get("inplace"))
    return node.target in ("relu_", torch.relu_) or "in_place" in node.meta


class _Proxy(fx.Proxy):
    """Marks `a += b` and its kin, which `torch.fx` would record as a plain `a + b`."""

    def _in_place(self, operation: Callable, other: Any) -> fx.Proxy:
        result = operation(self, other)
        result.node.meta["in_place"] = True
        return result

    __iadd__ = partialmethod(_in_place, operator.add)
    __isub__ = partialmethod(_in_place, operator.sub)
    __imul__ = partialmethod(_in_place, operator.mul)
    __itruediv__ = partialmethod(_in_place, operator.truediv)


class _Tracer(fx.Tracer):
    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _Proxy(node, self)

    def is_leaf_module(self, m: Module, module_qualified_name: str) -> bool:
        return is_ours(m) or super().is_leaf_module(m, module_qualified_name)


def _refuse_hidden_behaviour(model: Module) -> None:
    """Hooks and tied weights do not show in the graph, so the copy would lose them."""
    owners: dict[Tensor, str] = {}
    for name, module in model.named_modules():
        if module._forward_hooks or module._forward_pre_hooks:
            raise ValueError(f"cannot convert module '{name}', {type(module).__name__}: it has forward hooks")
        for parameter in module.parameters(recurse=False):
            if owners.setdefault(parameter, name) != name:
                raise ValueError(f"cannot convert modules '{owners[parameter]}' and '{name}': they share a weight")
