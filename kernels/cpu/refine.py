"""EP refinement of the prior, one core a network."""

from typing import Any

import numpy as np
from torch import Tensor

from aebgpu.kernels.cpu.gamma import absorb_precision
from aebgpu.kernels.cpu.jit import kernel
from aebgpu.kernels.cpu.threads import run_in_parallel

_WORK_PER_WEIGHT = 200  # against a sweep's one a row


@kernel
def _refine(thread: int, threads: int, means: Any, variances: Any, priors: Any, factors: Any, least: float) -> None:
    for network in range(thread, len(means), threads):
        a, b = priors[network, 0], priors[network, 1]
        for i in range(means.shape[1]):
            inverse = 1 / np.float64(variances[network, i])
            pull, precision = means[network, i] * inverse, inverse - factors[network, 0, i]
            cavity_a, cavity_b = a - factors[network, 1, i], b - factors[network, 2, i]
            if precision > 1e-6 and cavity_a > 1 and cavity_b > 0:
                a, b = absorb_precision(cavity_a, cavity_b, 1 / precision, pull / precision, False)
                factors[network, 0, i] = max((cavity_a - 1) / cavity_b, least)
                factors[network, 1, i], factors[network, 2, i] = a - cavity_a, b - cavity_b
                precision += factors[network, 0, i]
                means[network, i], variances[network, i] = pull / precision, 1 / precision
        priors[network, 0], priors[network, 1] = a, b


def refine(mean: Tensor, var: Tensor, prior: Tensor, factors: Tensor, least_precision: float) -> None:
    run_in_parallel(_refine, len(mean), _WORK_PER_WEIGHT * mean.numel(), mean, var, prior, factors, least_precision)
