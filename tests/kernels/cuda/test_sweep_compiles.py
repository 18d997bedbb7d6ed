import pytest

from aebgpu.kernels.cuda import refine, sweep
from aebgpu.kernels.cuda.layout import Home
from aebgpu.kernels.stack import GAUSSIAN, HETEROSCEDASTIC, SOFTMAX, Shape
from tests.emulation import cards, nvrtc
from tests.networks import name

MOST_STACK_BYTES = {
    Shape((13, 50, 1), GAUSSIAN): 0,
    Shape((90, 100, 1), GAUSSIAN): 0,
    Shape((90, 100, 100, 1), GAUSSIAN): 256,
    Shape((784, 50, 1), GAUSSIAN): 64,
    Shape((16, 50, 100), SOFTMAX): 0,
    Shape((200, 47, 47, 2), HETEROSCEDASTIC): 64,
    Shape((16, 127, 63, 26), SOFTMAX): 64,
}
"""For the benchmarks' shapes and the default's."""
HUGE = [Shape((784, 400, 400, 1024), SOFTMAX), Shape((60_000, 3000, 200), HETEROSCEDASTIC)]


def usage_on(card, shape):
    plan = sweep.plan(shape, True, card.shared_memory_per_block_optin)
    usage = nvrtc.usage(plan.kernel, card.architecture)
    assert usage.registers * plan.team.threads <= 2**16
    assert 4 * plan.homes.floats[Home.SHARED] <= card.shared_memory_per_block_optin
    return usage


@cards.EACH_CARD
@pytest.mark.parametrize("shape", MOST_STACK_BYTES, ids=name)
def test_common_shapes_hardly_spill(shape, card):
    assert usage_on(card, shape).stack <= MOST_STACK_BYTES[shape]


@pytest.mark.exhaustive
@pytest.mark.parametrize("shape", HUGE, ids=name)
def test_huge_shapes_fit_the_smallest_card(shape):
    assert usage_on(cards.T4, shape).stack <= 1024


@pytest.mark.parametrize("shape", [*MOST_STACK_BYTES, Shape((90, 100, 100, 100, 100, 1), GAUSSIAN)], ids=name)
def test_common_shapes_stay_on_an_h100s_chip(shape):
    assert sweep.plan(shape, False, cards.H100.shared_memory_per_block_optin).homes.floats[Home.GLOBAL] == 0


def test_tables_of_about_one_width_share_a_kernel():
    def kernels(widths):
        return {sweep.plan(Shape((width, 50, 1), GAUSSIAN), False, 10**5).kernel for width in widths}

    assert len(kernels(range(1, 16))) == len(kernels(range(768, 832))) == 1
    assert len(kernels(range(1, 1024))) == 32


def test_weights_in_global_memory_are_loaded_in_batches():
    """A load that waits for the store before it costs a trip to the L2 cache for each weight."""
    plan = sweep.plan(Shape((2000, 50, 1), GAUSSIAN), False, cards.T4.shared_memory_per_block_optin)
    lines = nvrtc.ptx(plan.kernel, 90).splitlines()
    accesses = "".join(line.split()[0][0] for line in lines if ".global.v2" in line)
    assert "l" * 16 + "s" * 16 in accesses
    assert "lslsls" not in accesses


@cards.EACH_CARD
def test_refine_stays_in_registers(card):
    assert nvrtc.usage(refine.KERNEL, card.architecture).stack == 0
