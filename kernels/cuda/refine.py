"""Launch the EP refinement of the prior."""

from torch import Tensor

from aebgpu.kernels.cuda import runtime

KERNEL = runtime.Kernel("refine", ("gamma.cuh", "refine.cu"), options=("--use_fast_math",))


def refine(mean: Tensor, var: Tensor, prior: Tensor, factors: Tensor, least_precision: float) -> None:
    runtime.launch(KERNEL, len(mean), 32, mean, var, prior, factors, mean.shape[1], least_precision)
