"""Sharing a kernel among torch's own OpenMP threads, for kernels that run between torch's operations.

Those threads spin for milliseconds after each operation. They so start in a microsecond, where one of `threads.py`
would take fifty and then compete with them for a core. After a `fork` they are as safe as torch itself is.
"""

import ctypes
from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

_WORK_PER_SHARE = 1_000_000  # multiplications in a matrix product: about ten microseconds


def _find_openmp() -> int:
    """The address of the function that starts a parallel region, or zero if this torch has none."""
    start = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    return 0 if start is None else ctypes.cast(start, ctypes.c_void_p).value or 0


_START = _find_openmp()


def team_for(jobs: int, work: int) -> tuple[int, int, int]:
    """What `share` needs: OpenMP's address, its number of threads, and the number of shares that the work is worth."""
    threads = torch.get_num_threads() if _START else 1
    return _START, threads, max(min(threads, jobs, work // _WORK_PER_SHARE), 1)


@intrinsic
def share(typing: Any, function: Any, team: Any, arguments: Any) -> Any:
    """Call the subroutine `function(share, shares, *arguments)` for every share. It may fail only for want of memory.

    All the threads are asked for even if the shares are fewer, since OpenMP would end those that it leaves out.
    """
    called = typing.resolve_function_type(function, (types.int64, types.int64, *arguments), {})
    compiled = function.dispatcher.overloads[called.args]
    word = ir.IntType(32)
    index = ir.IntType(64)
    address = ir.IntType(8).as_pointer()
    worker_type = ir.FunctionType(ir.VoidType(), [address])

    def define_worker(context: Any, module: Any, state_type: Any) -> Any:
        """It takes the next share until none is left. The state holds that number, a flag, `shares` and `arguments`."""
        worker = ir.Function(module, worker_type, module.get_unique_name("worker"))
        worker.linkage = "internal"
        builder = ir.IRBuilder(worker.append_basic_block())
        state = builder.bitcast(worker.args[0], state_type.as_pointer())
        counter, failed, shares_at, arguments_at = (cgutils.gep_inbounds(builder, state, 0, k) for k in range(4))
        shares = builder.load(shares_at)
        values = cgutils.unpack_tuple(builder, builder.load(arguments_at), len(arguments))
        with cgutils.for_range(builder, shares):
            own = builder.atomic_rmw("add", counter, index(1), "monotonic")
            with builder.if_then(builder.icmp_signed("<", own, shares)):
                operands = [own, shares, *values]
                status, _ = context.call_internal_no_propagate(builder, compiled.fndesc, compiled.signature, operands)
                with builder.if_then(status.is_error):
                    builder.store(index(1), failed)
        builder.ret_void()
        return worker

    def generate(context: Any, builder: Any, _signature: Any, values: Any) -> None:
        context.add_linking_libs([compiled.library])
        start, threads, shares = cgutils.unpack_tuple(builder, values[1])
        state = cgutils.alloca_once_value(
            builder, cgutils.pack_struct(builder, [index(0), index(0), shares, values[2]])
        )
        worker = define_worker(context, builder.module, state.allocated_type)
        data = builder.bitcast(state, address)
        with builder.if_else(builder.icmp_signed(">", shares, index(1))) as (together, alone):
            with together:
                start_type = ir.FunctionType(ir.VoidType(), [worker.type, address, word, word])
                region = builder.inttoptr(start, start_type.as_pointer())
                builder.call(region, [worker, data, builder.trunc(threads, word), word(0)])
            with alone:
                builder.call(worker, [data])
        with builder.if_then(cgutils.is_true(builder, builder.load(cgutils.gep_inbounds(builder, state, 0, 1)))):
            context.call_conv.return_user_exc(builder, MemoryError, ("a CPU kernel ran out of memory",))

    return types.void(function, team, arguments), generate
