"""Record an ordinary network as a `torch.fx` graph, with what the graph alone would lose."""

import copy
import operator
from collections.abc import Callable
from functools import partialmethod
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import Module


class Untraceable(Exception):
    """Its message names what cannot be recorded, and why."""


def trace(model: Module, path: str) -> fx.GraphModule:
    """The graph of a copy of `model`, which messages place at `path`."""
    _refuse_hidden_behaviour(model, path)
    root = copy.deepcopy(torch.nn.Sequential(model) if is_leaf(model) else model)
    try:
        return fx.GraphModule(root, _Tracer().trace(root), type(model).__name__)
    except Exception as error:  # the model's own code may raise anything when it is given proxies
        raise Untraceable(f"{_label(model, path)}: torch.fx cannot trace it ({error})") from error


def is_leaf(module: Module) -> bool:
    return _Tracer().is_leaf_module(module, "")


def is_ours(module: Module) -> bool:
    return type(module).__module__.startswith(f"{__package__}.")


def writes_in_place(node: fx.Node, module: Module | None) -> bool:
    if module is not None:
        return bool(getattr(module, "inplace", False)) and not isinstance(module, torch.nn.modules.dropout._DropoutNd)
    name = getattr(node.target, "__name__", str(node.target))
    is_named_so = name.endswith("_") and not name.endswith("__") and node.target not in (operator.and_, operator.or_)
    return is_named_so or bool(node.kwargs.get("inplace")) or "in_place" in node.meta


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


def _refuse_hidden_behaviour(model: Module, path: str) -> None:
    """Hooks and tied weights do not show in the graph, so the copy would lose them."""
    owners: dict[Tensor, str] = {}
    for name, module in model.named_modules(prefix=path):
        if module._forward_hooks or module._forward_pre_hooks:
            raise Untraceable(f"{_label(module, name)}: it has forward hooks")
        for parameter in module.parameters(recurse=False):
            if owners.setdefault(parameter, name) != name:
                raise Untraceable(f"modules '{owners[parameter]}' and '{name}': they share a weight")


def _label(module: Module, path: str) -> str:
    return f"module '{path}', {type(module).__name__}" if path else type(module).__name__
