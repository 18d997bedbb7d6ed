"""How the exact sweep shares a network among the threads of a block, and where each keeps its weights."""

import enum
import itertools
from typing import NamedTuple

from aebgpu.kernels.stack import Shape

_FULL_THREADS = 256  # the most that may each have 255 registers
_MOST_WORKERS = 480
_STAGING_FLOATS = 7000
_BATCH_REGISTERS = 16  # for a batch of the first layer's weights on their way from memory


class Home(enum.IntEnum):
    REGISTERS = 0
    SHARED = 1
    GLOBAL = 2


class Share(NamedTuple):
    """One thread's part of a layer."""

    split: int
    """How many threads share a unit."""
    units: int
    columns: int
    """Its weights of each unit."""


class Team(NamedTuple):
    workers: int
    threads: int
    """The workers, and a warp for the noises if there are any."""
    shares: list[Share]
    thin_output: bool
    """The threads of each unit of the last hidden layer hold the weights that it feeds, one column for each output."""


class Scratch(NamedTuple):
    """Two chunks of staged rows, two mailboxes each for noises and outputs, then each later layer's inputs and deltas.

    Sizes and places are in floats.
    """

    chunk: int
    row_size: int
    targets_at: int
    noise_at: int
    outputs_at: int
    inputs_at: list[int]
    input_slots: list[int]
    size: int


class Homes(NamedTuple):
    columns: list[dict[Home, int]]
    """For each layer, how many of a thread's columns stay in each memory."""
    starts: list[dict[Home, int]]
    scratch: Home
    floats: dict[Home, int]
    """Those used: of a thread's registers, and of a block's shared and global memory."""
    spare_registers: int


def share_out(shape: Shape) -> Team:
    """Of the two ways to hold the output layer, take the one that needs fewer instructions a row."""
    thin = _team(shape, thin_output=True)
    dense = _team(shape, thin_output=False)
    thin_output = thin.shares[-1]
    dense_output = dense.shares[-1]
    thin_instructions = thin_output.columns * (60 + 25 * thin_output.units)
    dense_instructions = 300 + 30 * dense_output.columns * dense_output.units
    return thin if thin_instructions <= dense_instructions else dense


def lay_out_scratch(shape: Shape, team: Team) -> Scratch:
    first = team.shares[0]
    targets_at = first.columns * first.split
    row_size = _round_up(targets_at + shape.targets + 1, 4)
    most_rows = min(max(_STAGING_FLOATS // (2 * row_size), 1), 32)
    chunk = 1 << (most_rows.bit_length() - 1)

    warps = team.workers // 32
    dense = team.shares[:-1] if team.thin_output else team.shares
    slots = [
        max(below.units * team.workers // below.split, above.columns * above.split)
        for below, above in itertools.pairwise(dense)
    ]
    mailboxes = [2 * shape.noises, 4 * shape.sizes[-1] * (warps if team.thin_output else 1)]
    pieces = [2 * chunk * row_size, *mailboxes, *(2 * (warps + 1) * each for each in slots)]
    noise_at, outputs_at, *inputs_at, size = itertools.accumulate(_round_up(piece, 4) for piece in pieces)
    return Scratch(chunk, row_size, targets_at, noise_at, outputs_at, [0, *inputs_at], [0, *slots], size)


def find_homes(team: Team, scratch: Scratch, shared_bytes: int) -> Homes:
    """Give each layer the fastest memory that still has room. The first layer can make use of what is left of each."""
    scratch_home = Home.SHARED if 4 * scratch.size <= shared_bytes else Home.GLOBAL
    used = dict.fromkeys(Home, 0) | {scratch_home: scratch.size}
    room = {Home.REGISTERS: _free_registers(team), Home.SHARED: shared_bytes // 4, Home.GLOBAL: 2**62}
    columns = [dict.fromkeys(Home, 0) for _ in team.shares]
    starts = [dict.fromkeys(Home, 0) for _ in team.shares]

    def column_floats(layer: int, home: Home) -> int:
        return 2 * team.shares[layer].units * (1 if home == Home.REGISTERS else team.workers)

    def columns_that_fit(layer: int, home: Home) -> int:
        return max(room[home] - used[home], 0) // column_floats(layer, home)

    def place(layer: int, home: Home, count: int) -> None:
        columns[layer][home] = count
        starts[layer][home] = used[home]
        used[home] += count * column_floats(layer, home)

    last = len(team.shares) - 1
    for layer in (last, *range(last)):  # the output layer is on the critical path, and usually small
        wanted = team.shares[layer].columns
        home = next(home for home in Home if wanted <= columns_that_fit(layer, home))
        if layer > 0 or home == Home.REGISTERS:
            place(layer, home, wanted)
    if not columns[0][Home.REGISTERS]:
        room[Home.REGISTERS] -= _BATCH_REGISTERS
        for home in Home:
            homeless = team.shares[0].columns - sum(columns[0].values())
            place(0, home, min(homeless, columns_that_fit(0, home) // 4 * 4))
    return Homes(columns, starts, scratch_home, used, room[Home.REGISTERS] - used[Home.REGISTERS])


def _team(shape: Shape, thin_output: bool) -> Team:
    """Take threads until each has about eight columns of the layer that needs most. The others use them if they can."""
    *hidden, outputs = shape.sizes[1:]
    widths = [units + 1 for units in hidden] + ([] if thin_output else [outputs])
    layers = list(zip(shape.sizes, widths, strict=False))
    noise_threads = 32 if shape.noises else 0
    wanted = [width * _split(inputs / 8, width, _FULL_THREADS - noise_threads) for inputs, width in layers]
    workers = min(_round_up(max(wanted), 32), _MOST_WORKERS)

    shares = list[Share]()
    for inputs, width in layers:
        split = _split((inputs + 1) / 4, width, workers)
        at_once = 1 if shares else 4
        columns = _round_up(inputs + 1, at_once * split) // split
        shares.append(Share(split, _round_up(width * split, workers) // workers, columns))
    if thin_output:
        shares.append(shares[-1]._replace(columns=outputs))
    return Team(workers, workers + noise_threads, shares, thin_output)


def _split(enough: float, width: int, threads: int) -> int:
    split = 1
    while split < min(enough, 32) and 2 * split * width <= threads:
        split *= 2
    return split


def _free_registers(team: Team) -> int:
    """Those that a thread can give to weights. A few spills cost less than a layer in slower memory."""
    *hidden, output = team.shares
    for_outputs = 4 * min(output.columns, 32) if team.thin_output else 16 + 4 * output.units
    busy = 32 + 3 * sum(share.units for share in hidden) + for_outputs
    return min(2**16 // _round_up(team.threads, 128), 255) - busy


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
