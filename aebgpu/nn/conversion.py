"""Turn an ordinary network into one of moment layers, by rewriting its `torch.fx` graph."""

import operator
from collections import Counter, OrderedDict
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import Module, functional

from aebgpu.nn.conv import Conv2d
from aebgpu.nn.fixed import ChannelAffine, Concatenate, Flatten, Mean, Rearrange
from aebgpu.nn.layer import MomentLayer
from aebgpu.nn.linear import Linear, LinearReLU, ReLU
from aebgpu.nn.pooling import AdaptiveAvgPool2d, AvgPool2d, MaxPool2d
from aebgpu.nn.tracing import is_leaf, is_ours, trace, writes_in_place

_OPTIONS: dict[type[Module], tuple[type[Module], str]] = {
    torch.nn.Linear: (Linear, "in_features out_features"),
    torch.nn.Conv2d: (Conv2d, "in_channels out_channels kernel_size stride padding dilation groups padding_mode"),
    torch.nn.ReLU: (ReLU, ""),
    torch.nn.Flatten: (Flatten, "start_dim end_dim"),
    torch.nn.AvgPool2d: (AvgPool2d, "kernel_size stride padding ceil_mode count_include_pad divisor_override"),
    torch.nn.AdaptiveAvgPool2d: (AdaptiveAvgPool2d, "output_size"),
    torch.nn.MaxPool2d: (MaxPool2d, "kernel_size stride padding dilation ceil_mode"),
}
"""For each ordinary module, ours and the constructor arguments that carry over."""

_MODULE_FORMS: dict[Any, type[Module]] = {
    **dict.fromkeys([functional.relu, torch.relu, torch.relu_, "relu", "relu_"], torch.nn.ReLU),
    functional.avg_pool2d: torch.nn.AvgPool2d,
    functional.adaptive_avg_pool2d: torch.nn.AdaptiveAvgPool2d,
    functional.max_pool2d: torch.nn.MaxPool2d,
}
_BATCH_NORMS = (torch.nn.BatchNorm1d, torch.nn.BatchNorm2d)
_DROPOUTS = (torch.nn.Dropout, torch.nn.Dropout1d, torch.nn.Dropout2d, torch.nn.AlphaDropout)
_DROPOUT_CALLS = (functional.dropout, functional.dropout1d, functional.dropout2d, functional.alpha_dropout)
_REARRANGEMENTS = ("contiguous", "flatten", "permute", "reshape", "squeeze", "transpose", "unsqueeze", "view")
_REARRANGING: dict[Any, str] = {name: name for name in _REARRANGEMENTS} | {"view": "reshape"}
_REARRANGING |= {getattr(torch, name): name for name in _REARRANGEMENTS if hasattr(torch, name)}
_SUMS = {operator.add: operator.add, torch.add: operator.add, "add": operator.add, operator.sub: operator.sub}


def convert(model: Module, *, init_var: float | None = None) -> Module:
    """A copy of `model` that returns Gaussians, with the weights as means and `init_var` as their variances.

    The default is each layer's prior variance, which suits training; as `init_var` goes to zero the means become the
    original's outputs. A `Sequential` chain gives a `Sequential`, and anything else a `torch.fx.GraphModule`.
    """
    if not isinstance(model, Module):
        raise TypeError(f"convert takes a torch.nn.Module, not {type(model).__name__}")
    net = trace(model)
    _Rewriter(net, init_var).run()
    return (_as_sequential(net) if type(model) is torch.nn.Sequential or is_leaf(model) else None) or net


class _Rewriter:
    def __init__(self, net: fx.GraphModule, init_var: float | None) -> None:
        self.net, self.graph, self.init_var = net, net.graph, init_var
        self.gaussians = {node for node in self.graph.nodes if node.op == "placeholder"}
        calls = [node for node in self.graph.nodes if node.op == "call_module"]
        self.originals = {node: net.get_submodule(str(node.target)) for node in calls}
        self.calls = Counter(node.target for node in calls)
        self.made: set[Module] = set()
        self.bases: dict[fx.Node, fx.Node] = {}
        """For each value that may share memory with an earlier one in the original, the first of them."""

    def run(self) -> None:
        refused = [
            self._describe(node)
            for node in list(self.graph.nodes)
            if node.op != "output" and self.gaussians.intersection(node.all_input_nodes) and not self._rewrite(node)
        ]
        if refused:
            raise ValueError(f"cannot convert {'; '.join(dict.fromkeys(refused))}")
        self.net.delete_all_unused_submodules()
        self.net.recompile()

    def _rewrite(self, node: fx.Node) -> bool:
        """Make `node` work on Gaussians, if it can."""
        target = node.target
        self.gaussians.add(node)
        if writes_in_place(node, self.originals.get(node)) and not self._overwrite(node):
            return False
        if isinstance(self.originals.get(node), torch.nn.Flatten):
            self._share_memory(node)
        if node.op == "call_module":
            return self._rewrite_module(node, self.originals[node])
        if target in ("size", "dim") or (target is getattr and node.args[1] in ("shape", "ndim", "dtype", "device")):
            self.gaussians.remove(node)
            with self.graph.inserting_before(node):
                node.update_arg(0, self.graph.call_module(self._add(f"{node.name}_of", Mean()), node.args[:1]))
        elif target in _MODULE_FORMS and len(node.all_input_nodes) == 1 and node.args:
            module = _MODULE_FORMS[target](*node.args[1:], **node.kwargs)
            node.args, node.kwargs = node.args[:1], {}
            self._call(node, module)
            return self._rewrite_module(node, module)
        elif target in _DROPOUT_CALLS and not node.kwargs["training"]:
            self._drop(node)
        elif target in _REARRANGING and node.args:
            self._share_memory(node)
            self._call(node, Rearrange(_REARRANGING[target]))
        elif target in (torch.cat, torch.concat):
            node.kwargs = {"dim" if name == "axis" else name: value for name, value in node.kwargs.items()}
            self._call(node, Concatenate())
        elif target in _SUMS and not node.kwargs and node.args[0] is not node.args[1]:
            node.op, node.target = "call_function", _SUMS[target]
        else:
            uncertain = [isinstance(argument, fx.Node) and argument in self.gaussians for argument in node.args]
            scaled = target in (operator.mul, operator.truediv) and uncertain == [True, False]
            return scaled or (target is operator.mul and uncertain == [False, True]) or target is operator.neg
        return True

    def _rewrite_module(self, node: fx.Node, module: Module) -> bool:
        kind = type(module)
        if is_ours(module):
            return True
        if len(node.args) != 1 or getattr(module, "return_indices", False):
            return False
        if kind is torch.nn.Identity or (kind in _DROPOUTS and not module.training):
            self._drop(node)
        elif kind in _BATCH_NORMS and not module.training and module.running_mean is not None:
            self._fold_batch_norm(node, module)
        elif kind is torch.nn.ReLU:
            self._fuse_relu(node)
        elif kind in _OPTIONS:
            self.net.add_submodule(str(node.target), self._counterpart(module))
        else:
            return False
        return True

    def _share_memory(self, node: fx.Node) -> None:
        source = node.all_input_nodes[0]
        self.bases[node] = self.bases.setdefault(source, source)

    def _overwrite(self, node: fx.Node) -> bool:
        """Let whatever reads the input from here on read `node`. False if another view of it is read later."""
        node.all_input_nodes[0].replace_all_uses_with(node, delete_user_cb=lambda user: user > node)
        self._share_memory(node)
        views = [view for view, base in self.bases.items() if base is self.bases[node] and view is not node]
        return not any(user > node for view in views for user in view.users)

    def _fold_batch_norm(self, node: fx.Node, norm: Any) -> None:
        scale = (norm.running_var + norm.eps).rsqrt() * (1 if norm.weight is None else norm.weight.detach())
        shift = (0 if norm.bias is None else norm.bias.detach()) - norm.running_mean * scale
        # Never a Linear: its units are the dimension that BatchNorm1d scales only if the input turns out to be 2-D.
        layer = self._sole_source(node, Conv2d) if type(norm) is torch.nn.BatchNorm2d else None
        if layer is None or len(layer.weight) != len(scale):
            self.net.add_submodule(str(node.target), ChannelAffine(scale, shift))
            return
        weight = layer.weight * scale.view(-1, 1, 1, 1)
        self._replace_source(node, Conv2d, weight, shift if layer.bias is None else shift + layer.bias * scale)

    def _fuse_relu(self, node: fx.Node) -> None:
        if layer := self._sole_source(node, Linear):
            self._replace_source(node, LinearReLU, layer.weight, layer.bias)
        else:
            self.net.add_submodule(str(node.target), ReLU())

    def _sole_source(self, node: fx.Node, kind: type[MomentLayer]) -> MomentLayer | None:
        """The layer that feeds `node`, if it is a `kind` made by this conversion and nothing else depends on it."""
        source = node.all_input_nodes[0]
        if source.op != "call_module" or len(source.users) > 1 or self.calls[source.target] > 1:
            return None
        layer = self.net.get_submodule(str(source.target))
        return layer if type(layer) is kind and layer in self.made else None

    def _replace_source(self, node: fx.Node, kind: type[MomentLayer], weight: Tensor, bias: Tensor | None) -> None:
        """Let the layer that feeds `node` do its work."""
        name = str(node.all_input_nodes[0].target)
        self.net.add_submodule(name, self._layer(kind, self.net.get_submodule(name), weight, bias))
        self._drop(node)

    def _counterpart(self, module: Any) -> Module:
        kind = _OPTIONS[type(module)][0]
        if issubclass(kind, MomentLayer):
            return self._layer(kind, module, module.weight, module.bias)
        return kind(**_options(module))

    def _layer(self, kind: type[MomentLayer], like: Any, weight: Tensor, bias: Tensor | None) -> MomentLayer:
        layer = kind(**_options(like), bias=bias is not None, device="meta", dtype=weight.dtype, init_var=self.init_var)
        layer.to_empty(device=weight.device)
        layer.set_variances(*[self.init_var or layer.prior_var] * len(layer.posteriors()))
        for (mean, _), value in zip(layer.posteriors(), (weight, bias), strict=False):
            mean.detach().copy_(value.detach())  # type: ignore[union-attr]
        self.made.add(layer)
        return layer.requires_grad_(like.weight.requires_grad)

    def _add(self, name: str, module: Module) -> str:
        while hasattr(self.net, name):
            name += "_"
        self.net.add_submodule(name, module)
        return name

    def _call(self, node: fx.Node, module: Module) -> None:
        node.op, node.target = "call_module", self._add(node.name, module)

    def _drop(self, node: fx.Node) -> None:
        node.replace_all_uses_with(node.all_input_nodes[0])
        self.graph.erase_node(node)

    def _describe(self, node: fx.Node) -> str:
        if node.op == "call_module":
            module = self.net.get_submodule(str(node.target))
            name = f"module '{node.target}', {module}"
            training = type(module) in _BATCH_NORMS + _DROPOUTS and module.training
        else:
            name = f"the call to {getattr(node.target, '__name__', node.target)}"
            training = node.target in _DROPOUT_CALLS
        if writes_in_place(node, self.originals.get(node)):
            name += ", in place"
        return f"{name}, in training mode (call model.eval() first)" if training else name


def _options(module: Module) -> dict[str, Any]:
    names = next(names for kind, (_, names) in _OPTIONS.items() if isinstance(module, kind))
    return {name: getattr(module, name) for name in names.split()}


def _as_sequential(net: fx.GraphModule) -> torch.nn.Sequential | None:
    """The same network as a `Sequential`, if each step feeds only the next."""
    first, *steps, output = net.graph.nodes
    chained = all(node.args == (before,) for before, node in zip([first, *steps], [*steps, output], strict=True))
    if not chained or any(node.op != "call_module" or node.kwargs for node in steps):
        return None
    modules: OrderedDict[str, Module] = OrderedDict()
    for node in steps:
        # `Sequential.append` names a module by the length, and would replace one after a gap in the numbers.
        name = str(len(modules)) if node.target[0].isdigit() else node.target.replace(".", "_")
        modules[f"{name}_{node.name}" if name in modules else name] = net.get_submodule(node.target)
    return torch.nn.Sequential(modules)
