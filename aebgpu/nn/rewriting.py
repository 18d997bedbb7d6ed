"""Rewrite the `torch.fx` graph of an ordinary network so that it carries Gaussians."""

import operator
from collections import Counter, OrderedDict
from typing import Any

import torch
from torch import fx
from torch.nn import Module, functional

from aebgpu.nn.activations import Activating, ReLU
from aebgpu.nn.counterparts import NAMESAKES, WITH_WEIGHTS, moment_layer
from aebgpu.nn.embedding import has_unsupported_options
from aebgpu.nn.fixed import DROPOUTS, VIEWS, ChannelAffine, batch_norm_affine
from aebgpu.nn.gaussian import DESCRIPTIONS, RULES
from aebgpu.nn.layer import MomentLayer
from aebgpu.nn.linear import Linear, LinearReLU
from aebgpu.nn.tracing import is_ours, writes_in_place

_ACTIVATION_CALLS: dict[Any, type[Module]] = {
    **dict.fromkeys([functional.relu, torch.relu, torch.relu_, "relu", "relu_"], torch.nn.ReLU),
    **dict.fromkeys([torch.tanh, torch.tanh_, "tanh", "tanh_"], torch.nn.Tanh),
    **dict.fromkeys([torch.sigmoid, torch.sigmoid_, "sigmoid", "sigmoid_"], torch.nn.Sigmoid),
    functional.leaky_relu: torch.nn.LeakyReLU,
    functional.gelu: torch.nn.GELU,
    functional.silu: torch.nn.SiLU,
}
"""Calls that become modules, so that they may be fused with a `Linear`."""
_BATCH_NORMS = (torch.nn.BatchNorm1d, torch.nn.BatchNorm2d)
_DROPOUTS = (torch.nn.Dropout, torch.nn.Dropout1d, torch.nn.Dropout2d, torch.nn.AlphaDropout)
_DROPOUT_CALLS = (*DROPOUTS, functional.alpha_dropout)
_SUMS = {operator.add: operator.add, torch.add: operator.add, "add": operator.add, operator.sub: operator.sub}


class Rewriter:
    """What the inputs give before they meet a layer, such as a mask, stays a tensor, and its code stays as it is."""

    def __init__(self, net: fx.GraphModule, path: str) -> None:
        self.net = net
        self.graph = net.graph
        self.prefix = f"{path}." if path else ""
        self.from_inputs = {node for node in self.graph.nodes if node.op == "placeholder"}
        self.gaussians: set[fx.Node] = set()
        calls = [node for node in self.graph.nodes if node.op == "call_module"]
        self.originals = {node: net.get_submodule(str(node.target)) for node in calls}
        self.calls = Counter(node.target for node in calls)
        self.made: set[MomentLayer] = set()
        self.bases: dict[fx.Node, fx.Node] = {}
        """For each value that may share memory with an earlier one in the original, the first of them."""

    def run(self) -> list[str]:
        """Rewrite the graph, and describe each step that could not be."""
        refused = [
            self._describe(node)
            for node in list(self.graph.nodes)
            if node.op != "output" and self.from_inputs.intersection(node.all_input_nodes) and not self._rewrite(node)
        ]
        self.net.delete_all_unused_submodules()
        self.net.recompile()
        return list(dict.fromkeys(refused))

    def new_layers(self) -> list[MomentLayer]:
        return [module for module in self.net.modules() if module in self.made]

    def last_layer(self) -> MomentLayer | None:
        """The new layer, if any, whose output is the network's as it stands."""
        [output] = self.graph.find_nodes(op="output")
        layer = self._sole_source(output) if len(output.all_input_nodes) == 1 else None
        return None if getattr(layer, "activation", None) else layer

    def _rewrite(self, node: fx.Node) -> bool:
        """Make `node` work on Gaussians, if it can."""
        target = node.target
        if target in DESCRIPTIONS or (target is getattr and node.args[1] in DESCRIPTIONS):
            return True
        self.from_inputs.add(node)
        module = self.originals.get(node)
        is_uncertain = bool(self.gaussians.intersection(node.all_input_nodes))
        if is_uncertain:
            self.gaussians.add(node)
        if writes_in_place(node, module) and not self._overwrite(node):
            return False
        if isinstance(module, torch.nn.Flatten) or target is operator.getitem or _name(target) in VIEWS:
            self._share_memory(node)
        if module is not None:
            return self._rewrite_module(node, module) or not (is_uncertain or list(module.parameters()))
        return self._rewrite_call(node) if is_uncertain else True

    def _rewrite_call(self, node: fx.Node) -> bool:
        target = node.target
        uncertain = [isinstance(argument, fx.Node) and argument in self.gaussians for argument in node.args]
        if target in _ACTIVATION_CALLS and len(node.all_input_nodes) == 1 and node.args:
            module = _ACTIVATION_CALLS[target](*node.args[1:], **node.kwargs)
            node.args = node.args[:1]
            node.kwargs = {}
            node.op = "call_module"
            node.target = self._add(node.name, module)
            return self._rewrite_module(node, module)
        if target in _DROPOUT_CALLS:
            if node.kwargs["training"]:
                return False
            self._drop(node)
        elif target == "mean":
            node.op = "call_function"
            node.target = torch.mean
        elif target in _SUMS and not node.kwargs and node.args[0] is not node.args[1]:
            node.op = "call_function"
            node.target = _SUMS[target]
        elif target is operator.mul:
            return not all(uncertain)
        elif target in (operator.truediv, operator.getitem):
            return uncertain == [True, False]
        else:
            return target in RULES or target is operator.neg
        return True

    def _rewrite_module(self, node: fx.Node, module: Any) -> bool:
        kind = type(module)
        if is_ours(module) and not isinstance(module, Activating):
            pass
        elif len(node.args) != 1 or getattr(module, "return_indices", False):
            return False
        elif kind is torch.nn.Identity or (kind in _DROPOUTS and not module.training):
            self._drop(node)
            return True
        elif kind in _BATCH_NORMS and not module.training and module.running_mean is not None:
            self._fold_batch_norm(node, module)
        elif kind is torch.nn.Embedding and (has_unsupported_options(module) or node in self.gaussians):
            return False
        elif kind in WITH_WEIGHTS:
            self._install(str(node.target), moment_layer(module, module.weight, getattr(module, "bias", None)))
        elif kind in NAMESAKES or isinstance(module, Activating):
            module.__class__ = NAMESAKES.get(kind, kind)
            if isinstance(module, Activating):
                self._fuse(node, module)
        else:
            return False
        self.gaussians.add(node)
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
        with torch.no_grad():
            scale, shift = batch_norm_affine(norm.running_mean, norm.running_var, norm.weight, norm.bias, norm.eps)
        layer = self._sole_source(node)
        # Never a Linear: its units are the dimension that BatchNorm1d scales only if the input turns out to be 2-D.
        is_foldable = type(norm) is torch.nn.BatchNorm2d and isinstance(layer, torch.nn.Conv2d)
        if not is_foldable or layer.out_channels != len(scale):
            self.net.add_submodule(str(node.target), ChannelAffine(scale, shift))
            return
        weight = layer.weight * scale.view(-1, 1, 1, 1)
        bias = shift if layer.bias is None else shift + layer.bias * scale
        self._install(str(node.all_input_nodes[0].target), moment_layer(layer, weight, bias))
        self._drop(node)

    def _fuse(self, node: fx.Node, activation: Activating) -> None:
        layer = self._sole_source(node)
        if not isinstance(layer, Linear) or layer.activation is not None:
            return
        if isinstance(activation, ReLU):
            layer.__class__ = LinearReLU
        else:
            layer.activation = activation.activation
        self._drop(node)

    def _sole_source(self, node: fx.Node) -> Any:
        """The layer that feeds `node`, if this conversion made it and nothing else depends on it."""
        source = node.all_input_nodes[0]
        if source.op != "call_module" or len(source.users) > 1 or self.calls[source.target] > 1:
            return None
        layer = self.net.get_submodule(str(source.target))
        return layer if layer in self.made else None

    def _install(self, name: str, layer: MomentLayer) -> None:
        self.net.add_submodule(name, layer)
        self.made.add(layer)

    def _add(self, name: str, module: Module) -> str:
        while hasattr(self.net, name):
            name += "_"
        self.net.add_submodule(name, module)
        return name

    def _drop(self, node: fx.Node) -> None:
        node.replace_all_uses_with(node.all_input_nodes[0])
        self.graph.erase_node(node)

    def _describe(self, node: fx.Node) -> str:
        module = self.originals.get(node)
        if module is None:
            name = f"the call to {_name(node.target)}"
            if owners := list(node.meta.get("nn_module_stack", ())):
                name += f" in module '{self.prefix}{owners[-1].partition('@')[0]}'"
            training = node.target in _DROPOUT_CALLS
        else:
            name = f"module '{self.prefix}{node.target}', {type(module).__name__}"
            training = type(module) in _BATCH_NORMS + _DROPOUTS and module.training
        if writes_in_place(node, module):
            name += ", in place"
        return f"{name}, in training mode (call model.eval() first)" if training else name


def _name(target: Any) -> str:
    return getattr(target, "__name__", target)


def as_sequential(net: fx.GraphModule) -> torch.nn.Sequential | None:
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
