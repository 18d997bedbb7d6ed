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
from aebgpu.ops.pbp.schedule import Schedule

LATER_WEIGHT = 2.2
"""A weight beyond the first layer, whose input is uncertain, costs as much as this many in the first."""
PREDICTION = 0.35
"""A forward pass, as a share of the cost of learning from a row."""

CPU_ROW = 0.12e-6
"""For one network to learn from a row, whatever its size."""
CPU_SWEEP_WEIGHT = 0.063e-9
"""The same, for each of its weights, in the exact sweep."""
CPU_SWEEP_SCAN = 0.3
"""Going over the first layer's inputs, zero or not, as a share of learning from them all."""
CPU_SWEEP_ROOM = 100_000
"""The weights that a core's cache holds. The sweep takes half as long again over the others."""
CPU_BATCH_WEIGHT = 0.053e-9
"""For each weight and each row of a minibatch."""
CPU_STEP_WEIGHT = 1.8e-9
"""For each weight in each minibatch step, however few its rows."""
CPU_PROBE = 130e-6
CPU_PROBE_WEIGHT = 32e-9
CLEAR_GAIN = 1.15
"""How many times as quick batches must be for a CPU to take them."""

GPU_START = 0.2
"""A tenth of what a process pays to start the GPU and load the compiled kernels. A smaller gain is not worth it."""
GPU_COMPILE = 0.2
"""A hundredth of what a machine pays to compile the kernels that all tables share."""
GPU_COMPILE_SWEEP = 1.5
"""The sweep is compiled for each shape, which may never come again, so this counts in full."""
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
GPU_PROBE = 0.3e-3
GPU_BATCH_WEIGHT = 0.04e-9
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


class Work(NamedTuple):
    """What one stack of networks is about to do."""

    shape: Shape
    networks: int
    rows: int
    """Those that each network learns from in an epoch, or predicts."""
    epochs: int = 0
    """Zero for prediction."""
    batch_size: int | None = None
    """As the estimators take it: 1 is the exact sweep, and None is "auto"."""
    retention: float = 1.0

    def steps(self, device_type: str) -> int:
        """The minibatch steps of all epochs."""
        schedule = Schedule.of(self.shape, self.batch_size, self.epochs, device_type)
        return schedule.steps(self.rows, self.epochs, self.retention)


class Load(NamedTuple):
    """A stack's time on a GPU that does nothing else, and the share of the GPU that it keeps busy."""

    seconds: float
    share: float


def gpu_is_quicker(work: Sequence[Work]) -> bool:
    """For rows that start on the host. Work too small to pay even on an H100 leaves the driver alone."""
    sweeps = sum(each.batch_size == 1 for each in work)
    to_gain = cpu_seconds(work, torch.get_num_threads()) - GPU_START - GPU_COMPILE - GPU_COMPILE_SWEEP * sweeps
    if to_gain <= 0 or to_gain <= gpu_seconds(work, GPU_MULTIPROCESSORS) or not torch.cuda.is_available():
        return False
    try:
        multiprocessors = torch.cuda.get_device_properties(torch.cuda.current_device()).multi_processor_count
    except RuntimeError:  # whoever tries this GPU will say why it does not start
        return True
    return to_gain > gpu_seconds(work, multiprocessors)


def cpu_seconds(work: Sequence[Work], cores: int) -> float:
    """The cores share all the work, but one network learns on one core."""
    total = longest = 0.0
    for each in work:
        network = _core_seconds(each)
        total += network * each.networks
        if each.epochs:
            longest = max(longest, network)
    return max(total / cores, longest)


def sweep_seconds(shape: Shape, rows: int, density: float = 1.0) -> float:
    """For one network on a core. It skips all but that `density` of the inputs, since the rest are zero."""
    size = _weighted_size(shape, CPU_SWEEP_SCAN + density)
    return rows * (CPU_ROW + CPU_SWEEP_WEIGHT * (size + max(size - CPU_SWEEP_ROOM, 0) / 2))


def batches_seconds(shape: Shape, rows: int, steps: int, passes: int = 1) -> float:
    """For one network on a core."""
    probes = passes * (CPU_PROBE + CPU_PROBE_WEIGHT * shape.weights)
    updates = steps * CPU_STEP_WEIGHT * shape.weights
    return probes + updates + rows * (CPU_ROW + CPU_BATCH_WEIGHT * _weighted_size(shape))


def cpu_prefers_sweep(shape: Shape, rows: int, steps: int, density: float) -> bool:
    """For one pass. Batches must be clearly quicker, since on many rows the sweep is a little more accurate."""
    return sweep_seconds(shape, rows, density) <= CLEAR_GAIN * batches_seconds(shape, rows, steps)


def _core_seconds(work: Work) -> float:
    """For one network, by the quicker of the ways that the batch size allows."""
    if not work.epochs:
        return PREDICTION * work.rows * (CPU_ROW + CPU_SWEEP_WEIGHT * _weighted_size(work.shape))
    rows = work.rows * work.epochs
    swept = sweep_seconds(work.shape, rows)
    if work.batch_size == 1:
        return swept
    batched = batches_seconds(work.shape, rows, work.steps("cpu"), work.epochs)
    return batched if work.batch_size else min(swept, batched)


def gpu_seconds(work: Sequence[Work], multiprocessors: int) -> float:
    """Once the kernels are loaded. The stacks run side by side, on streams of their own, while the host queues more."""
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
    one_pass = GPU_BATCH_WEIGHT * size * work.rows * work.networks / multiprocessors
    if not work.epochs:
        return Load(PREDICTION * one_pass, share=1.0)
    if work.batch_size != 1:
        waiting = GPU_STEP_LAYER * (hidden_layers + 1) * work.steps("cuda") + GPU_PROBE * work.epochs
        busy = work.epochs * one_pass
        return Load(waiting + busy, share=busy / (waiting + busy))
    far_weights = max(work.shape.weights - GPU_SWEEP_ROOM, 0)
    row = GPU_SWEEP_LAYER * hidden_layers + GPU_SWEEP_WEIGHT * size + GPU_SWEEP_FAR_WEIGHT * far_weights
    waves = math.ceil(work.networks / multiprocessors)
    return Load(work.epochs * work.rows * row * waves, share=work.networks / (waves * multiprocessors))


def _weighted_size(shape: Shape, first_weight: float = 1.0) -> float:
    first, *later = shape.layer_weights
    return first_weight * first + LATER_WEIGHT * sum(later)
