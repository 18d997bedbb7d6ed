"""EP refinement of the prior, one core a network."""

from typing import Any

import numpy as np
from torch import Tensor

from aebgpu.kernels.cpu.gamma import absorb_precision
from aebgpu.kernels.cpu.jit import kernel
from aebgpu.kernels.cpu.threads import run_interruptibly

_WORK_PER_WEIGHT = 200  # against a sweep's one a row


@kernel
def _refine(
    thread: int, threads: int, cancelled: Any, means: Any, variances: Any, priors: Any, factors: Any, least: float
) -> None:
    for network in range(thread, len(means), threads):
        a = priors[network, 0]
        b = priors[network, 1]
        for i in range(means.shape[1]):
            if cancelled[0]:
                break
            inverse = 1 / np.float64(variances[network, i])
            pull = means[network, i] * inverse
            precision = inverse - factors[network, 0, i]
            cavity_a = a - factors[network, 1, i]
            cavity_b = b - factors[network, 2, i]
            if precision > 1e-6 and cavity_a > 1 and cavity_b > 0:
                a, b = absorb_precision(cavity_a, cavity_b, 1 / precision, pull / precision, False)
                factors[network, 0, i] = max((cavity_a - 1) / cavity_b, least)
                factors[network, 1, i] = a - cavity_a
                factors[network, 2, i] = b - cavity_b
                precision += factors[network, 0, i]
                means[network, i] = pull / precision
                variances[network, i] = 1 / precision
        priors[network, 0] = a
        priors[network, 1] = b


def refine(mean: Tensor, var: Tensor, prior: Tensor, factors: Tensor, least_precision: float) -> None:
    run_interruptibly(_refine, len(mean), _WORK_PER_WEIGHT * mean.numel(), mean, var, prior, factors, least_precision)
