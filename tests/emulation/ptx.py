"""Run the PTX that NVRTC makes of a kernel on CPU tensors, with `ptx.cpp` checking races, bounds and alignment."""

import ctypes
import functools
import itertools
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch

from aebgpu.kernels.cuda.runtime import as_scalar
from aebgpu.kernels.stack import Visits
from tests.emulation import cards, nvrtc

_SPECIAL_REGISTERS = "%tid.x", "%ctaid.x", "__local_depot"
_SHARED_START = 1 << 16
_seeds = itertools.count()


class KernelFault(AssertionError):
    pass


class _Assembled(ctypes.Structure):
    _fields_ = (
        ("opcode", ctypes.c_char_p),
        ("guard", ctypes.c_int),
        ("guard_is_negated", ctypes.c_int),
        ("count", ctypes.c_int),
        ("operands", ctypes.c_int * 6),
    )


def launch(kernel, blocks, threads, *arguments, shared_bytes=0, card=cards.H100):
    """Stands in for `runtime.launch`. The kernel may touch only its tensors, and the rows of a table of visits."""
    program = _assemble(kernel, card.architecture)
    assert blocks > 0
    assert 0 < threads <= program.most_threads
    assert threads % 32 == 0
    assert shared_bytes <= card.shared_memory_per_block_optin

    tensors = [argument for argument in arguments if isinstance(argument, torch.Tensor)]
    tensors += [rows for tensor in tensors for rows in getattr(tensor, "points_to", [])]
    assert all(tensor.is_contiguous() for tensor in tensors)
    spans = np.array([(tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes) for tensor in tensors], np.uint64)
    registers = program.registers_at_start([as_scalar(argument) for argument in arguments])
    error = _emulator().launch(
        *(program.instructions, len(program.instructions)),
        *(registers.ctypes, len(registers), spans.ctypes, len(spans)),
        *(blocks, threads, shared_bytes, program.local_bytes, next(_seeds)),
    )
    if error:
        raise KernelFault(f"{kernel.name}: {error.decode()}")


def follow_visits(monkeypatch):
    """Make each table of visits say which tensors its addresses are in."""
    make_table = Visits.table._function

    def table(visits):
        made = make_table(visits)
        made.points_to = [tensor for rows in visits.rows for tensor in rows[:3] if tensor is not None]
        return made

    monkeypatch.setattr(Visits.table, "_function", table)


class _Program:
    """One entry of a PTX module, with a register for each of its variables, constants, labels and parameters."""

    def __init__(self, text, name):
        entry = re.sub(r"//.*", "", text).split(f".entry {name}(")[1].split(".entry")[0]
        header, _, body = entry.rpartition("}")[0].partition("{")
        self.most_threads = int(re.search(r"\.maxntid (\d+)", header)[1])
        self.local_bytes = -(-int(re.search(r"__local_depot\d*\[(\d+)]|$", body)[1] or 0) // 16) * 16
        self._parameters = re.findall(r"\.param \.(\w+) [^,)]*?(\w+_param_\d+)", header)
        self._registers = {register: index for index, register in enumerate(_SPECIAL_REGISTERS)}
        self._values = {"bytes": _SHARED_START}
        instructions = []
        for statement in re.findall(r"\$\w+:|[^\s{};][^;]*", body):
            if statement.endswith(":"):
                self._values[statement[:-1]] = len(instructions)
            elif not statement.startswith("."):
                instructions += self._parse(statement)
        self.instructions = (_Assembled * len(instructions))(*instructions)
        self._start = np.array([self._value(operand) % 2**64 for operand in self._registers], np.uint64)

    def registers_at_start(self, scalars):
        registers = self._start.copy()
        for (kind, name), scalar in zip(self._parameters, scalars, strict=True):
            assert kind in (f"{'f' if scalar.dtype.kind == 'f' else 'u'}64", "b64"), f"{name} is not a {scalar.dtype}"
            if name in self._registers:
                registers[self._registers[name]] = scalar.view(np.uint64)
        return registers

    def _parse(self, statement):
        negated, guard, opcode, rest = re.fullmatch(r"(?:@(!?)(\S+)\s+)?(\S+)\s*(.*)", statement, re.DOTALL).groups()
        operands = [_split(operand) for operand in re.findall(r"{[^}]*}|[^,\s][^,]*", rest)]
        guard = self._register(guard) if guard else -1
        return [
            _Assembled(opcode.encode(), guard, bool(negated), len(flat), tuple(map(self._register, flat)))
            for opcode, *flat in _simplify(opcode, operands)
        ]

    def _register(self, operand):
        operand = re.sub(r"(?<=__local_depot)\d+", "", operand)
        return self._registers.setdefault(operand, len(self._registers))

    def _value(self, operand):
        if re.fullmatch(r"0[fd][0-9A-F]+", operand):
            return int(operand[2:], 16)
        if re.match(r"-?\d", operand):
            return int(operand.rstrip("U"), 0)
        is_unknown_special = "." in operand and operand not in _SPECIAL_REGISTERS
        assert not is_unknown_special, f"the emulator does not know {operand}"
        return self._values.get(operand, -1)


def _split(operand):
    """A vector's elements, an address's base and offset, or a lone operand less a shuffle's unused predicate."""
    if operand.startswith("["):
        base, _, offset = operand.strip("[] ").partition("+")
        return [base, offset or "0"]
    return re.split(r",\s*", operand.strip("{} ").partition("|")[0])


def _simplify(opcode, operands):
    """The same as instructions that `ptx.cpp` knows, each an opcode and then its operands."""
    if opcode.startswith("ld.param"):
        return [["mov.b64", *operands[0], operands[1][0]]]
    if opcode.startswith("ld."):
        operands = operands[::-1]
    if opcode.startswith("mov.") and (pieces := max(map(len, operands))) > 1:
        targets, sources = operands
        bits = int(opcode[-2:]) // pieces
        if len(targets) > 1:
            return [["shr.u64", target, *sources, str(bits * place)] for place, target in enumerate(targets)]
        return [
            ["bfi.b64", *targets, each, *targets, str(bits * place), str(bits)] for place, each in enumerate(sources)
        ]
    return [[opcode, *itertools.chain(*operands)]]


@functools.cache
def _assemble(kernel, architecture):
    return _Program(nvrtc.ptx(kernel, architecture), kernel.name)


@functools.cache
def _emulator():
    if not shutil.which("g++"):
        pytest.skip("running PTX needs g++")
    flags = ["-std=c++20", "-O2", "-ftree-vectorize", "-march=native", "-ffp-contract=off", "-fno-strict-aliasing"]
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/ptx.so"
        subprocess.run(["g++", *flags, "-shared", "-fPIC", Path(__file__).with_suffix(".cpp"), "-o", path], check=True)
        library = ctypes.CDLL(path)
    library.launch.restype = ctypes.c_char_p
    return library
