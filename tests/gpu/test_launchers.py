"""The real CuPy and the real Triton accept our launches, and hand the driver what we meant."""

import importlib.util
import re
import warnings

import pytest
import torch

from aebgpu.kernels.cuda import jacobi
from aebgpu.kernels.stack import GAUSSIAN, Shape
from aebgpu.ops import backend, selfcheck, trials
from aebgpu.ops.catalogue import OPERATIONS
from aebgpu.ops.pbp import predict, sweep
from tests.emulation import cards
from tests.emulation.driver import run_over_mock_driver
from tests.networks import problem

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the other tests use the real driver")
needs_cupy = pytest.mark.skipif(not importlib.util.find_spec("cupy"), reason="needs CuPy, though no GPU")
WIDE = Shape((784, 50, 1), GAUSSIAN)


def check_all_on_the_second_gpu(launches, backend_name):
    """The failure and the launches of each operation's self-check."""
    torch.use_deterministic_algorithms(True, warn_only=True)  # so that no output is right by chance
    results = {}
    for operation in OPERATIONS:
        if operation.gpu_backend == backend_name:
            launches.clear()
            failure = selfcheck.failure(operation, torch.device("cuda:1"), torch.float32)
            results[operation.name] = failure, list(launches)
    return results


def assert_launched_but_found_wrong(results):
    """The mock runs nothing, so the numbers are all that a self-check should object to."""
    assert results
    for failure, launches in results.values():
        assert "gives wrong numbers" in failure
        assert {launch.device for launch in launches} == {1}


def through_triton(gpu, launches):
    jacobi.invert = lambda *_, **__: None  # CuPy launches this part of a minibatch step, and may not be installed
    checks = check_all_on_the_second_gpu(launches, "triton")
    selfcheck.failure = lambda *_: None
    with torch.cuda.stream(side := torch.cuda.Stream(1)):
        predict.predict(*problem(trials.SHALLOW, [130, 130], "cuda:1"))
    return checks, launches[-1], side.cuda_stream, gpu.contexts


def test_triton():
    checks, last, stream, contexts = run_over_mock_driver(through_triton)
    assert_launched_but_found_wrong(checks)
    assert (last.name, last.blocks, last.threads, last.stream) == ("_predict_in_registers", 10, 128, stream)
    assert contexts == {1}


def through_cupy(gpu, launches):
    checks = check_all_on_the_second_gpu(launches, "cuda")
    selfcheck.failure = lambda *_: None
    stack, visits = problem(WIDE, [3, 3], "cuda:1")
    side = torch.cuda.Stream(1)
    side.wait_stream(torch.cuda.current_stream(1))
    with torch.cuda.stream(side), torch.cuda.device(0):
        sweep.sweep(stack, visits, 7, torch.tensor([3, 3]), torch.zeros(2, dtype=torch.int64, device="cuda:1"))
    arguments = (*(tensor.data_ptr() for tensor in (*stack[1:], visits.table)), 7)
    return checks, launches[-1], side.cuda_stream, arguments, gpu.contexts


@needs_cupy
def test_cupy():
    checks, last, stream, arguments, contexts = run_over_mock_driver(through_cupy)
    assert_launched_but_found_wrong(checks)
    assert (last.name, last.device, last.blocks, last.threads, last.stream) == ("sweep", 1, 2, 256, stream)
    assert 48 * 1024 < last.shared_bytes <= cards.H100.shared_memory_per_block_optin
    assert last.first_arguments == arguments
    assert contexts == {1}


def on_a_v100_without_a_c_compiler(gpu, _launches):
    def warning(operation):
        with warnings.catch_warnings(record=True, action="always") as caught:
            assert backend.choose(operation, gpu.device, torch.float32).backend == "torch"
        return str(caught[-1].message)

    without_compiler = warning(predict.OPERATION)
    gpu.card = cards.T4._replace(name="V100", minor=0)
    return without_compiler, warning(sweep.OPERATION)


@needs_cupy
def test_their_real_errors_get_the_right_cure(tmp_path):
    environment = {"CC": "absent-compiler", "TRITON_CACHE_DIR": str(tmp_path)}
    without_compiler, old_card = run_over_mock_driver(on_a_v100_without_a_c_compiler, **environment)
    assert re.search("does not compile or launch.*Install gcc", without_compiler)
    assert re.search("does not compile or launch.*Use a card of 7.5 or later", old_card)
