"""Minibatch steps: the networks are copied into a workspace, where a CUDA graph takes them from step to step."""

import functools
from collections.abc import Hashable
from typing import NamedTuple

import torch
import triton
from torch import Tensor

from aebgpu.kernels.stack import Batches, Combine, Stack, Visits, upload
from aebgpu.kernels.triton import kronecker, likelihoods
from aebgpu.kernels.triton.absorb import absorb
from aebgpu.kernels.triton.graphs import Repeater
from aebgpu.kernels.triton.observe import observe
from aebgpu.kernels.triton.plan import Plan, matrices, plan_for
from aebgpu.kernels.triton.sums import sum_over_rows
from aebgpu.kernels.triton.workspace import ROWS, Workspace, allocate

_WORKSPACE_BYTES = 2**30  # a stack that needs more goes through in groups
_MOST_NETWORKS = 2**16 - 1  # on the last axis of a grid
_MOST_KEPT = 64
_MOST_KEPT_BYTES = 4 * _WORKSPACE_BYTES


class _Prepared(NamedTuple):
    work: Workspace
    probe: Repeater
    step: Repeater
    capacity: int
    nbytes: int


_kept: dict[Hashable, _Prepared] = {}
"""From call to call, the least recently used first. A call takes its own out meanwhile, so it needs no lock."""


def minibatch(stack: Stack, visits: Visits, turn: int, batches: Batches, combine: Combine) -> None:
    plan = plan_for(stack.shape)
    networks = len(stack.mean)
    capacity = triton.next_power_of_2(max(int(batches.bounds.diff().max()), int(batches.probed.max()), ROWS.value))
    # The capacity differs from process to process, and so would groups that follow from it.
    group = min(networks if combine else _group_size(plan, capacity, networks), _MOST_NETWORKS)
    with torch.cuda.device_of(stack.mean):
        for first in range(0, networks, group):
            some = slice(first, first + group)
            part = Stack(stack.shape, stack.mean[some], stack.var[some], stack.noise[some])
            _run_group(plan, part, visits.table[some], turn, batches.of(some), capacity, combine)


def release_memory() -> None:
    """Drop the workspaces that are kept, with their graphs, for the next call."""
    _kept.clear()


@functools.lru_cache(maxsize=64)
def _bytes_for_one(plan: Plan, capacity: int) -> int:
    return sum(buffer.nbytes for buffer in allocate(plan, 1, capacity, torch.device("meta")))


def _group_size(plan: Plan, capacity: int, networks: int) -> int:
    return min(max(_WORKSPACE_BYTES // _bytes_for_one(plan, capacity), 1), networks)


def _run_group(
    plan: Plan, stack: Stack, table: Tensor, turn: int, batches: Batches, capacity: int, combine: Combine
) -> None:
    device = stack.mean.device
    networks = len(stack.mean)
    steps = batches.bounds.shape[1] - 1
    likelihood = likelihoods.find(stack.shape.likelihood.name)
    # Calls on one stream follow each other on the device too, so only they may share a workspace.
    key = plan, stack.shape.likelihood, networks, device, torch.cuda.current_stream() if stack.mean.is_cuda else None
    prepared = _kept.pop(key, None)
    if prepared is None or prepared.capacity < capacity:
        del prepared  # its memory can serve the larger one
        prepared = _prepare(plan, likelihood, networks, capacity, device)
    work = prepared.work

    state = [*matrices(plan, stack, work.weights), (stack.noise, work.noise[:, : plan.sizes.noises])]
    work.weights.zero_()  # the velocities, and the padding, which a NaN in an earlier call would have reached
    for original, copy in [*state, (table, work.table), (upload(batches.memory, device), work.memory)]:
        copy.copy_(original)
    bounds = upload(torch.vstack([0 * batches.probed, batches.probed, batches.bounds.T]), device)
    work.cursor.copy_(upload(torch.tensor([bounds.data_ptr(), turn]), device))
    if combine is None and device.type == "cuda":
        prepared.probe.run(1)
        prepared.step.run(steps)
    else:
        _probe(work, plan, likelihood, combine)
        for _ in range(steps):
            _step(work, plan, likelihood, combine)
    for original, copy in state:
        original.copy_(copy)
    _keep(key, prepared)


def _prepare(
    plan: Plan, likelihood: triton.JITFunction, networks: int, capacity: int, device: torch.device
) -> _Prepared:
    with torch.inference_mode(False):
        work = allocate(plan, networks, capacity, device)
    probe, step = (Repeater(functools.partial(each, work, plan, likelihood, None)) for each in (_probe, _step))
    return _Prepared(work, probe, step, capacity, networks * _bytes_for_one(plan, capacity))


def _keep(key: Hashable, prepared: _Prepared) -> None:
    others = _kept.copy()
    total = prepared.nbytes + sum(other.nbytes for other in others.values())
    for dropped, (oldest, other) in enumerate(others.items()):
        if total <= _MOST_KEPT_BYTES and len(others) - dropped < _MOST_KEPT:
            break
        _kept.pop(oldest, None)
        total -= other.nbytes
    _kept[key] = prepared


def _probe(work: Workspace, plan: Plan, likelihood: triton.JITFunction, combine: Combine) -> None:
    observe(work, plan, likelihood)
    sum_over_rows(work, plan, combine)
    kronecker.invert_factors(work, combine)


def _step(work: Workspace, plan: Plan, likelihood: triton.JITFunction, combine: Combine) -> None:
    observe(work, plan, likelihood)
    sum_over_rows(work, plan, combine)
    kronecker.propose(work)
    absorb(work, plan, combine)
