"""Every operation that has a GPU kernel."""

from aebgpu.ops import devices
from aebgpu.ops.layers import activation, adf_step, linear
from aebgpu.ops.linalg import eigh, inv_threshold, kron_penalty

OPERATIONS = (
    *devices.FOR_TRAINING,
    *(module.OPERATION for module in (linear, activation, adf_step, kron_penalty, eigh, inv_threshold)),
)
