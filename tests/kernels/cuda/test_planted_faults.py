"""The PTX emulator finds mistakes that a GPU would show only now and then, or not at all."""

import functools

import pytest
import torch

from aebgpu.kernels.cuda import runtime, sweep
from aebgpu.kernels.stack import GAUSSIAN, Shape
from aebgpu.ops.pbp.sweep import definition
from tests.emulation import cards, ptx
from tests.networks import assert_same_state, problem

SHAPE = Shape((9, 40, 30, 1), GAUSSIAN)
FAULTS = {
    "a missing barrier": ("in[u].out;\n        meet<ALL_WORKERS, WORKERS>();", "in[u].out;", "race"),
    "one mailbox for two rows": ("c.parity = position % 2;", "c.parity = 0;", "race"),
    "a missing asynchronous wait": ("        wait_for_copies();\n", "", "asynchronous copy"),
    "a shared index out of bounds": ("i < SCRATCH_SIZE;", "i <= SCRATCH_SIZE;", "shared memory out of bounds"),
    "a row out of bounds": ("first + position >= total ?", "first + position > total ?", "global .* out of bounds"),
    "a misaligned load": ("(c.staged + Own::input(0))", "(c.staged + Own::input(1))", "misaligned"),
    "a barrier that a warp skips": (
        "        meet<EVERYONE, THREADS>();\n        const Row",
        "const Row",
        "deadlock|race",
    ),
}


def run(monkeypatch, right="", wrong="", card=cards.H100):
    """The sweep's source with one change, on the emulator even if there is a GPU."""
    plan = sweep.plan(SHAPE, True, card.shared_memory_per_block_optin)
    assert not right or plan.kernel.source.count(right) == 1
    changed = plan.kernel._replace(files=(), definitions=plan.kernel.source.replace(right, wrong))
    monkeypatch.setattr(sweep, "plan", lambda *_: plan._replace(kernel=changed))
    monkeypatch.setattr(runtime, "read", lambda _file: "")
    monkeypatch.setattr(runtime, "shared_memory_limit", lambda _device: 0)
    monkeypatch.setattr(runtime, "launch", functools.partial(ptx.launch, card=card))
    ptx.follow_visits(monkeypatch)
    stack, visits = problem(SHAPE, [40, 40])
    sweep.sweep(stack, visits, 0, torch.tensor([40, 40]), torch.zeros(2, dtype=torch.int64))
    return stack


@pytest.mark.parametrize("card", [cards.T4, cards.H100, cards.RTX_5090], ids=lambda card: card.name)
def test_the_source_as_it_is_has_none(monkeypatch, card):
    """The oldest cards copy rows without `cp.async`, and the newest have a compiler of their own."""
    exact, visits = problem(SHAPE, [40, 40], dtype=torch.float64)
    definition(exact, visits, 0, torch.tensor([40, 40]), torch.zeros(2, dtype=torch.int64))
    assert_same_state(run(monkeypatch, card=card), exact, 1e-4)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught(monkeypatch, fault):
    right, wrong, message = FAULTS[fault]
    with pytest.raises(ptx.KernelFault, match=message):
        run(monkeypatch, right, wrong)
