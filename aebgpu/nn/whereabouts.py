"""Name the module in which a Gaussian met code that takes only tensors."""

import sys
import traceback
from collections.abc import Iterable
from types import FrameType

from torch.nn import Module

CURE = "Use the layers of aebgpu.nn from there on, convert only what comes after it, or pass it the Gaussian's .mean"


def innermost_module(frames: Iterable[FrameType]) -> str | None:
    """The path and the class of the last module that is running in `frames`, which go from the outermost inward."""
    selves = [frame.f_locals.get("self") for frame in frames]
    modules = [each for each in selves if isinstance(each, Module)]
    if not modules:
        return None
    paths = (path for root in modules for path, module in root.named_modules() if module is modules[-1])
    kind = type(modules[-1]).__name__
    return f"module '{path}', {kind}" if (path := next(paths)) else f"module {kind}"


def refusal(what: str) -> str:
    """The message for a function or an attribute that a Gaussian does not support."""
    stack = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
    if module := innermost_module(reversed(stack)):
        return f"{what}, and one has reached {module}. {CURE}"
    return f"{what}: use a layer of aebgpu.nn, or its .mean and .var"
