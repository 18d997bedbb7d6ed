"""Keeping the estimators' products as accurate as float32, whatever `torch.set_float32_matmul_precision` allows.

tf32 and bfloat16 keep three digits or fewer, which is less than a variance needs where large terms cancel. The setting
belongs to the whole process, so it is left alone, and such products are taken in float64.
"""

import torch
from torch import Tensor


def unrounded(tensor: Tensor) -> Tensor:
    """`tensor`, or a float64 copy if torch may round it in a product."""
    if torch.compiler.is_exporting():  # the graph runs elsewhere
        return tensor
    library = torch.backends.cuda if tensor.is_cuda else torch.backends.mkldnn
    return tensor.double() if library.matmul.fp32_precision in ("tf32", "bf16") else tensor


def product(left: Tensor, right: Tensor) -> Tensor:
    return (unrounded(left) @ unrounded(right)).to(left.dtype)
