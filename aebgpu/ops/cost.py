"""How long work takes on a CPU and on a GPU, from its shapes alone. The same call always gets the same device.

Times are in seconds. `python -m bench sweep` prints these estimates beside what it measures. The CPU's constants were
measured on a core of an AMD EPYC with AVX-512. The GPU's are an H100's, from prototypes of the kernels and from their
machine code. They need only be right within a factor of two or so: where the choice is close, it matters little.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from aebgpu.kernels.stack import Shape

LATER_WEIGHT = 2.0
"""A weight beyond the first layer, whose input is uncertain, costs as much as this many in the first."""
PREDICTION = 0.35
"""A forward pass, as a share of the cost of learning from a row."""

CPU_ROW = 0.12e-6
"""For one network to learn from a row, whatever its size."""
CPU_WEIGHT = 0.063e-9
"""The same, for each of its weights."""

GPU_CALL = 0.2
"""A tenth of what a process pays to start the GPU and load the compiled kernels. A smaller gain is not worth it."""
GPU_EPOCH = 0.7e-3
"""The host's launches for one epoch of a stack."""
GPU_UPLOAD = 0.8e-9
"""For each value of the rows."""
GPU_SWEEP_LAYER = 0.4e-6
"""A row's way through a hidden layer of the exact sweep, in which one multiprocessor holds one network."""
GPU_SWEEP_WEIGHT = 0.06e-9
GPU_SWEEP_ROOM = 45_000
"""The weights that a multiprocessor holds."""
GPU_SWEEP_FAR_WEIGHT = 0.2e-9
"""For each weight beyond those, which it fetches from the cache."""
GPU_STEP_LAYER = 15e-6
"""A minibatch step's way through a layer, however few its rows."""
GPU_STEP_WEIGHT = 0.04e-9
"""For one multiprocessor, each weight and each row of a minibatch."""
GPU_MULTIPROCESSORS = 132

LAPACK_EIGH = 4.7e-8
"""A float64 eigendecomposition on the CPU, over n². It holds up to the kernel's largest n."""
SLOW_FLOAT64_EIGH = 1.4e-8
"""The same in the Jacobi kernel, over n³, on one multiprocessor of a card with few float64 units."""
ROUND_TRIP = 0.3e-3
"""To wait for the GPU, fetch a result, and send one back."""
FAST_FLOAT64_CARDS = {(6, 0), (7, 0), (8, 0), (9, 0), (10, 0)}
"""By compute capability. The others run float64 at 1/32 or 1/64 of the rate of float32."""

# A sketch of the schedule for batch_size="auto".
_SMALLEST_AUTOMATIC_BATCH = 32
_LARGEST_AUTOMATIC_BATCH = 4096
_MOST_SWEPT_WEIGHTS = 2**15


class Work(NamedTuple):
    """What one stack of networks is about to do."""

    shape: Shape
    networks: int
    rows: int
    """Those that each network learns from in an epoch, or predicts."""
    epochs: int = 0
    """Zero for prediction."""
    batch_size: int | str = "auto"
    """As the estimators take it: 1 is the exact sweep."""


class Load(NamedTuple):
    """A stack's time on a GPU that does nothing else, and the share of the GPU that it keeps busy."""

    seconds: float
    share: float


def gpu_is_quicker(work: Sequence[Work]) -> bool:
    """For rows that start on the host. Work too small to pay even on an H100 does not start the GPU to ask its size."""
    on_cpu = cpu_seconds(work, torch.get_num_threads())
    if on_cpu <= GPU_CALL or on_cpu <= GPU_CALL + gpu_seconds(work, GPU_MULTIPROCESSORS):
        return False
    try:
        multiprocessors = torch.cuda.get_device_properties(torch.cuda.current_device()).multi_processor_count
    except RuntimeError:  # whoever tries this GPU will say why it does not start
        return True
    return on_cpu > GPU_CALL + gpu_seconds(work, multiprocessors)


def cpu_seconds(work: Sequence[Work], cores: int) -> float:
    """The cores share all the work, but the exact sweep gives a network to one core."""
    total = longest = 0.0
    for each in work:
        network = each.rows * (each.epochs or PREDICTION) * (CPU_ROW + CPU_WEIGHT * _weighted_size(each.shape))
        total += network * each.networks
        if each.epochs and _batch_rows(each) == 1:
            longest = max(longest, network)
    return max(total / cores, longest)


def gpu_seconds(work: Sequence[Work], multiprocessors: int) -> float:
    """Without `GPU_CALL`. The stacks run side by side, on streams of their own, while the host queues more."""
    loads = [gpu_load(each, multiprocessors) for each in work]
    longest = max(load.seconds for load in loads)
    total = sum(load.seconds * load.share for load in loads)
    launches = GPU_EPOCH * sum(each.epochs for each in work)
    upload = GPU_UPLOAD * max(each.rows * each.shape.sizes[0] for each in work)
    return upload + max(longest, total, launches)


def lapack_is_quicker(matrices: int, n: int, device: torch.device) -> bool:
    """Whether float64 eigenproblems that are on a GPU, and small enough for the kernel, are worth a trip to the CPU."""
    card = torch.cuda.get_device_properties(device)
    if (card.major, card.minor) in FAST_FLOAT64_CARDS:
        return False
    waves = math.ceil(matrices / card.multi_processor_count)
    return ROUND_TRIP + matrices * LAPACK_EIGH * n**2 < waves * SLOW_FLOAT64_EIGH * n**3


def gpu_load(work: Work, multiprocessors: int) -> Load:
    size = _weighted_size(work.shape)
    hidden_layers = len(work.shape.sizes) - 2
    one_pass = GPU_STEP_WEIGHT * size * work.rows * work.networks / multiprocessors
    if not work.epochs:
        return Load(PREDICTION * one_pass, share=1.0)
    batch_rows = _batch_rows(work)
    if batch_rows > 1:
        waiting = GPU_STEP_LAYER * (hidden_layers + 1) * math.ceil(work.rows / batch_rows)
        return Load(work.epochs * (waiting + one_pass), share=one_pass / (waiting + one_pass))
    far_weights = max(work.shape.weights - GPU_SWEEP_ROOM, 0)
    row = GPU_SWEEP_LAYER * hidden_layers + GPU_SWEEP_WEIGHT * size + GPU_SWEEP_FAR_WEIGHT * far_weights
    waves = math.ceil(work.networks / multiprocessors)
    return Load(work.epochs * work.rows * row * waves, share=work.networks / (waves * multiprocessors))


def _weighted_size(shape: Shape) -> float:
    first, *later = shape.layer_weights
    return first + LATER_WEIGHT * sum(later)


def _batch_rows(work: Work) -> float:
    """The rows of a typical step, or 1 for the exact sweep. Automatic batches grow with the rows seen so far."""
    if not isinstance(work.batch_size, str):
        return work.batch_size
    hidden = work.shape.sizes[1:-1]
    rows = min(work.rows / (4 * sum(hidden) * len(hidden)), _LARGEST_AUTOMATIC_BATCH)
    if work.shape.weights > _MOST_SWEPT_WEIGHTS:
        return max(rows, _SMALLEST_AUTOMATIC_BATCH / 2)
    return rows if rows >= _SMALLEST_AUTOMATIC_BATCH else 1
