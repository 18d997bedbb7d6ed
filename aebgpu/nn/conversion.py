"""Turn an ordinary network, or parts of one, into moment layers."""

import copy
import difflib
import math
import sys
import traceback
from collections.abc import Iterable
from typing import Any

import torch
from torch.nn import Module

from aebgpu.nn.gaussian import Gaussian
from aebgpu.nn.layer import MomentLayer
from aebgpu.nn.rewriting import Rewriter, as_sequential
from aebgpu.nn.tracing import Untraceable, is_leaf, trace
from aebgpu.nn.whereabouts import CURE, innermost_module

_CONTAINERS = (torch.nn.Sequential, torch.nn.ModuleList, torch.nn.ModuleDict)


def convert(model: Module, *, only: Iterable[str] | None = None, init_var: float | None = None) -> Module:
    """A copy of `model` whose weights are Gaussians, with the model's weights as their means.

    Parameters
    ----------
    model : torch.nn.Module
        It is left as it is. Call `model.eval()` first if what is converted has dropout or batch normalisation.
    only : list of str, optional
        The submodules to convert, named as in `model.named_modules()`. What lies before them runs as it did, and need
        not be traceable. What lies after them gets a `Gaussian`. By default the whole model is converted.
    init_var : float, optional
        The variance of every weight. By default the variances are so small that the copy predicts what the model
        does, until an `optim.ADF` is made for it. That starts them from the prior, which it then narrows by the data.

    Returns
    -------
    torch.nn.Module
        With `only`, one of the model's own class. Otherwise a `Sequential` for a `Sequential` chain or a single layer,
        and a `torch.fx.GraphModule` for anything else.

    Raises
    ------
    ValueError
        If a name in `only` does not exist, or something cannot be converted. The message names it.

    Examples
    --------
    >>> import torch
    >>> from aebgpu import nn
    >>> encoder = torch.nn.TransformerEncoderLayer(16, nhead=2, batch_first=True)
    >>> model = torch.nn.Sequential(encoder, torch.nn.Flatten(), torch.nn.Linear(80, 3)).eval()
    >>> net = nn.convert(model, only=["2"])
    >>> x = torch.randn(4, 5, 16)
    >>> mean, var = net(x)
    >>> torch.allclose(mean, model(x), atol=1e-5)
    True
    """
    if not isinstance(model, Module):
        raise TypeError(f"convert takes a torch.nn.Module, not {type(model).__name__}")
    if init_var is not None and not 0 < init_var < math.inf:
        raise ValueError(f"init_var must be positive and finite, not {init_var}")
    if only is None:
        net, rewriter = _converted(model, "")
        _start_variances(rewriter.new_layers(), rewriter.last_layer(), init_var)
        return net

    names = _checked_names(model, only)
    net = copy.deepcopy(model)
    layers = []
    for name in names:
        original = model.get_submodule(name)
        part, rewriter = _converted(original, name)
        layers += rewriter.new_layers()
        is_single = is_leaf(original) and isinstance(part, torch.nn.Sequential) and len(part) == 1
        _replace(net, net.get_submodule(name), part[0] if is_single else part)  # type: ignore[index]
    _start_variances(layers, None, init_var)
    if _name_the_module not in net._forward_hooks.values():
        net.register_forward_hook(_name_the_module, always_call=True)
    return net


def _start_variances(layers: list[MomentLayer], last: MomentLayer | None, init_var: float | None) -> None:
    """Any variance before an activation moves the mean after it, so only the last layer's may be wide at once.

    The other layers share one prior's worth of standard deviation, since a deep network's signal would drown.
    """
    depth = max(len(layers) - 1, 1)
    for layer in layers:
        layer.init_var = init_var or (None if layer is last else layer.prior_var / depth**2)
        layer.start_variances(held=init_var is None and layer is not last)


def _converted(model: Module, path: str) -> tuple[Module, Rewriter]:
    """The whole of `model`, which lies at `path`."""
    try:
        net = trace(model, path)
    except Untraceable as error:
        raise ValueError(f"cannot convert {error}. {_offer(model, path)}") from error.__cause__
    rewriter = Rewriter(net, path)
    if refused := rewriter.run():
        if path and is_leaf(model):  # it was traced inside a Sequential
            refused = [refused[0].replace(f"'{path}.0'", f"'{path}'")]
        raise ValueError(f"cannot convert {'; '.join(refused)}. {_offer(model, path)}")
    chain = as_sequential(net) if type(model) is torch.nn.Sequential or is_leaf(model) else None
    converted = net if chain is None else chain
    converted.training = model.training
    return converted, rewriter


def _replace(net: Module, old: Module, new: Module) -> None:
    """Wherever it is held, since a model may know one module by two names."""
    for name in [name for name, module in net.named_modules(remove_duplicate=False) if module is old]:
        net.set_submodule(name, new)


def _checked_names(model: Module, only: Iterable[str]) -> list[str]:
    """The names, less those that lie inside another of them."""
    names = [only] if isinstance(only, str) else list(only)
    if not names or not all(isinstance(name, str) for name in names):
        raise ValueError(f"only must list the names of submodules, as model.named_modules() gives them, not {only!r}")
    known = [name for name, _ in model.named_modules(remove_duplicate=False) if name]
    for name in names:
        if name not in known:
            endings = [each for each in known if each.endswith(f".{name}")]
            choices = difflib.get_close_matches(name, known) or endings[-3:] or known[-3:]
            raise ValueError(f"{type(model).__name__} has no module {name!r}. Did you mean one of {choices}?")
        owner = model.get_submodule(name.rpartition(".")[0])
        if is_leaf(owner) and not isinstance(owner, _CONTAINERS):
            raise ValueError(
                f"cannot convert module {name!r}: the {type(owner).__name__} that holds it may read its weights "
                "without calling it. Convert only what comes after that module."
            )
    return [name for name in dict.fromkeys(names) if not any(name.startswith(f"{other}.") for other in names)]


def _offer(model: Module, path: str) -> str:
    linears = [name for name, module in model.named_modules(prefix=path) if type(module) is torch.nn.Linear]
    example = linears[-1] if linears and linears[-1] != path else "head"
    return f"To leave that as it is, name the layers that follow it, as in convert(model, only=[{example!r}])"


def _name_the_module(net: Module, _inputs: Any, output: Any) -> None:
    """A forward hook, for errors that a Gaussian cannot word itself, such as that of `x.mean(1)`."""
    if output is not None or (error := sys.exception()) is None or CURE in str(error):
        return
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    holds_gaussian = any(isinstance(value, Gaussian) for value in frames[-1].f_locals.values())
    if holds_gaussian and isinstance(error, TypeError | AttributeError):
        error.add_note(f"A Gaussian has reached {innermost_module(frames)}. {CURE}")
