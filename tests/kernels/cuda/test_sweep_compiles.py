import pytest

from aebgpu.kernels.cuda import refine, sweep
from aebgpu.kernels.stack import GAUSSIAN, HETEROSCEDASTIC, SOFTMAX, Shape
from tests import hostcuda
from tests.networks import ODD_SHAPES, name

SHARED_BYTES = {80: 163 * 1024, 90: 227 * 1024}
LARGE = [Shape((784, 400, 400, 10), SOFTMAX), Shape((60_000, 3000, 200), HETEROSCEDASTIC)]


@pytest.mark.parametrize("architecture", hostcuda.ARCHITECTURES)
@pytest.mark.parametrize("shape", [*ODD_SHAPES, *LARGE], ids=name)
def test_sweep_fits_a_multiprocessor(shape, architecture):
    plan = sweep.plan(shape, True, SHARED_BYTES[architecture])
    assert hostcuda.compile_for_gpu(plan.kernel, architecture)["registers"] * plan.threads <= 2**16
    assert 4 * plan.shared_floats <= SHARED_BYTES[architecture]


@pytest.mark.parametrize("sizes", [(13, 50, 1), (90, 100, 1), (90, 100, 100, 1), (90, 100, 100, 100, 100, 1)])
def test_the_papers_networks_stay_on_the_chip(sizes):
    plan = sweep.plan(Shape(sizes, GAUSSIAN), False, SHARED_BYTES[90])
    assert plan.global_floats == 0
    assert hostcuda.compile_for_gpu(plan.kernel, 90)["stack"] <= (0 if len(sizes) == 3 else 128)


@pytest.mark.parametrize("architecture", hostcuda.ARCHITECTURES)
def test_refine_stays_in_registers(architecture):
    assert hostcuda.compile_for_gpu(refine.KERNEL, architecture)["stack"] == 0
