"""How torch's autocast and float32 matmul settings apply to products of moments.

Moments stay in the weights' dtype; only the operands of a product are rounded. They are never rounded to float16,
whose range holds neither small variances nor squared means.
"""

import contextlib

import torch
from torch import Tensor


def autocast_dtype(like: Tensor) -> torch.dtype | None:
    kind = like.device.type
    if kind == "meta" or like.dtype == torch.float64 or not torch.is_autocast_enabled(kind):
        return None
    return torch.get_autocast_dtype(kind)


def torch_products(like: Tensor, autocast: torch.dtype | None) -> contextlib.AbstractContextManager:
    """The context for products in plain torch, whatever autocast region it is entered from."""
    if autocast is None and autocast_dtype(like) is None:
        return contextlib.nullcontext()
    return torch.autocast(like.device.type, torch.bfloat16, enabled=autocast == torch.bfloat16, cache_enabled=False)


def kernel_products(autocast: torch.dtype | None) -> str:
    """The format of a kernel's operands: "bf16", "tf32" or "ieee". tf32 has float16's digits and float32's range."""
    if autocast == torch.bfloat16:
        return "bf16"
    return "tf32" if autocast == torch.float16 or torch.backends.cuda.matmul.fp32_precision == "tf32" else "ieee"
