"""Minibatch steps: the networks are copied into a workspace, where a CUDA graph takes them from step to step."""

import functools
import threading
from collections.abc import Hashable

import torch
import triton
from torch import Tensor

from aebgpu.kernels.stack import Combine, Stack, Visits, upload
from aebgpu.kernels.triton.absorb import absorb
from aebgpu.kernels.triton.graphs import Repeater
from aebgpu.kernels.triton.observe import observe
from aebgpu.kernels.triton.plan import Plan, matrices, plan_for
from aebgpu.kernels.triton.workspace import ROWS, Workspace, allocate

_WORKSPACE_BYTES = 2**30  # a stack that needs more goes through in groups
_MOST_NETWORKS = 2**16 - 1  # on the last axis of a grid


def minibatch(stack: Stack, visits: Visits, turn: int, bounds: Tensor, combine: Combine) -> None:
    plan, networks = plan_for(stack.shape), len(bounds)
    capacity = triton.next_power_of_2(max(int(bounds.diff().max()), ROWS.value))
    # The capacity differs from process to process, and so would groups that follow from it.
    group = min(networks if combine else _group_size(plan, capacity, networks), _MOST_NETWORKS)
    with torch.cuda.device_of(stack.mean):
        for first in range(0, networks, group):
            some = slice(first, first + group)
            part = Stack(stack.shape, stack.mean[some], stack.var[some], stack.noise[some])
            _run_group(plan, part, visits.table[some], turn, bounds[some], capacity, combine)


def release_memory() -> None:
    """Drop the workspaces that are kept, with their graphs, for the next call."""
    _prepare.cache_clear()


@functools.lru_cache(maxsize=64)
def _bytes_for_one(plan: Plan, capacity: int) -> int:
    return sum(buffer.nbytes for buffer in allocate(plan, 1, capacity, torch.device("meta")))


def _group_size(plan: Plan, capacity: int, networks: int) -> int:
    return min(max(_WORKSPACE_BYTES // _bytes_for_one(plan, capacity), 1), networks)


def _run_group(
    plan: Plan, stack: Stack, table: Tensor, turn: int, bounds: Tensor, capacity: int, combine: Combine
) -> None:
    device, steps = stack.mean.device, bounds.shape[1] - 1
    user = threading.get_ident(), torch.cuda.current_stream() if device.type == "cuda" else None
    work, repeater = _prepare(plan, len(bounds), capacity, device, user)
    state = [*matrices(plan, stack, work.weights), (stack.noise, work.noise[:, : plan.noises])]
    work.weights.zero_()  # a NaN in an earlier call would have reached the padding
    for original, copy in [*state, (table, work.table)]:
        copy.copy_(original)
    bounds = upload(bounds.T.contiguous(), device)
    work.cursor.copy_(upload(torch.tensor([bounds.data_ptr(), turn]), device))
    if combine is None and device.type == "cuda":
        repeater.run(steps)
    else:
        for _ in range(steps):
            _step(work, plan, combine)
    for original, copy in state:
        original.copy_(copy)


@functools.lru_cache(maxsize=4)
def _prepare(
    plan: Plan, networks: int, capacity: int, device: torch.device, _user: Hashable
) -> tuple[Workspace, Repeater]:
    """Calls from different threads or streams may overlap, so each `_user` has a workspace of its own."""
    with torch.inference_mode(False):
        work = allocate(plan, networks, capacity, device)
    return work, Repeater(functools.partial(_step, work, plan, None))


def _step(work: Workspace, plan: Plan, combine: Combine) -> None:
    observe(work, plan)
    absorb(work, plan, combine)
