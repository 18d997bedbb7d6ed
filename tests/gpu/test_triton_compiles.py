"""Every Triton kernel compiles for each generation of cards, fits its shared memory, and hardly spills."""

import pytest
import torch

from aebgpu import nn
from aebgpu.kernels.cuda import jacobi
from aebgpu.kernels.stack import HETEROSCEDASTIC, SOFTMAX, Shape
from aebgpu.ops import trials
from aebgpu.ops.catalogue import OPERATIONS
from aebgpu.ops.pbp.encode import encode
from aebgpu.ops.pbp.minibatch import minibatch
from aebgpu.ops.pbp.predict import predict
from aebgpu.pbp.records import map_tensors
from tests.emulation import cards
from tests.networks import batches, problem
from tests.ops import test_encode
from tests.tritonaot import compile_launches

YEAR = Shape((90, 100, 2), HETEROSCEDASTIC)
DEFAULT = Shape((250, 47, 47, 2), HETEROSCEDASTIC)
LETTERS = Shape((16, 127, 63, 26), SOFTMAX)


@pytest.fixture
def compile_for(pretend_gpu, monkeypatch):
    """`compile_for(card, call)` gives the kernels that `call()` would launch there, once they are known to fit."""
    pretend_gpu.use_real_kernels()
    monkeypatch.setattr(jacobi, "invert", lambda *_, **__: None)  # it is not Triton's

    def compile_kernels(card, call):
        pretend_gpu.card = card
        kernels = compile_launches(call, [card.architecture])
        assert [kernel.name for kernel in kernels if kernel.shared > card.shared_memory_per_block_optin] == []
        return kernels

    return compile_kernels


def step_and_predict(shape, combine=None):
    def call():
        stack, visits = problem(shape, [1], "cuda")
        minibatch(stack, visits, 0, batches([[0, 1]]), combine)
        predict(stack, visits)

    return call


def spilling(kernels, most_bytes):
    return {kernel.name: kernel.spilled for kernel in kernels if kernel.spilled > most_bytes}


@cards.EACH_CARD
def test_one_hidden_layer(compile_for, card):
    kernels = compile_for(card, step_and_predict(YEAR, combine=lambda _sums: None))
    assert len({kernel.name for kernel in kernels}) == 10
    assert not spilling(kernels, 128 if card is cards.T4 else 32)


@cards.EACH_CARD
@pytest.mark.exhaustive
def test_two_hidden_layers_and_many_classes(compile_for, card):
    assert not spilling(compile_for(card, step_and_predict(LETTERS)), 128 if card is cards.T4 else 32)


@cards.EACH_CARD
def test_networks_of_any_width_and_depth_share_their_kernels(compile_for, card):
    """They are also those of the self-checks."""
    sizes = [(1, 1, 1, 2), (15, 47, 47, 2), (16, 63, 63, 63, 2), (5000, 64, *range(63, 18, -3), 4), (31, 47, 2)]
    shapes = [DEFAULT, trials.DEEP, trials.SHALLOW, *(Shape(each, HETEROSCEDASTIC) for each in sizes)]
    kernels = compile_for(card, lambda: [step_and_predict(shape)() for shape in shapes])
    assert len(kernels) == len({kernel.name for kernel in kernels}) == 10
    assert not spilling(kernels, 128 if card is cards.T4 else 32)


@pytest.mark.exhaustive
def test_wide_layers_share_their_kernels_too(compile_for):
    kernels = compile_for(cards.T4, step_and_predict(Shape((40, 250, 256, 130, 200, 1000), SOFTMAX)))
    assert sum(kernel.name == "_observe" for kernel in kernels) == 5


@cards.EACH_CARD
def test_tables_share_their_encoding_kernels(compile_for, card):
    def call():
        for rows, features, dtype in [(1, 1, torch.float32), (64, 16, torch.float32), (50, 90, torch.float64)]:
            x, encoding = test_encode.problem(rows, features, dtype, test_encode.STYLES["all"])
            encode(x.cuda(), map_tensors(encoding, torch.Tensor.cuda))

    kernels = compile_for(card, call)
    assert sorted(kernel.name for kernel in kernels) == ["_plain", "_plain", "_ramps", "_whiten"]
    assert not spilling(kernels, 32)


@cards.EACH_CARD
@pytest.mark.exhaustive
def test_a_large_layer_on_tensor_cores(compile_for, card):
    """Its means and variances end up in different layouts, which has aborted the compiler for sm_120."""

    def call():
        x = nn.Gaussian(*(torch.empty(2048, 768, device="cuda", requires_grad=True) for _ in range(2)))
        with torch.autocast("cuda", torch.float16):
            out = nn.LinearReLU(768, 768).cuda()(x)
        (out.mean.sum() + out.var.sum()).backward()

    assert not spilling(compile_for(card, call), 896 if card is cards.T4 else 256)


@cards.EACH_CARD
def test_the_other_operations(compile_for, card):
    """Without float64 tensor cores, the penalty spills."""

    def call():
        for operation in OPERATIONS:
            if operation.gpu_backend == "triton" and operation.name not in ("minibatch", "predict", "encode"):
                operation.trial(torch.device("cuda"), torch.float32)

    assert not spilling(compile_for(card, call), 256 if card in (cards.A100, cards.H100) else 896)
