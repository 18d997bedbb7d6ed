"""The PBP authors' C program (github.com/HIPS/Probabilistic-Backpropagation), as a peer in the same run."""

import argparse
import ctypes
import os
from pathlib import Path
from typing import Any

import numpy as np


def add_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--c-library", type=Path, help="the authors' C sources as a shared library, to time beside ours"
    )


class Network:
    def __init__(self, library: Path, sizes: tuple[int, ...]) -> None:
        self._library = ctypes.CDLL(str(library.resolve()))
        self._library.init_network.restype = ctypes.c_void_p
        self._random, hidden = np.random.default_rng(0), np.array(sizes[1:-1], np.int32)
        draws = self._random.standard_normal(len(sizes) * (max(sizes) + 1) ** 2)
        self._network = ctypes.c_void_p(self._library.init_network(_at(hidden), len(hidden), sizes[0], _at(draws)))

    def fit(self, x: np.ndarray, y: np.ndarray, epochs: int) -> None:
        x, y = (np.ascontiguousarray((part - part.mean(0)) / (part.std(0) + 1e-12), np.float64) for part in (x, y))
        terminal = os.dup(1)
        with open(os.devnull, "wb") as nowhere:  # it prints its progress
            os.dup2(nowhere.fileno(), 1)
        for _ in range(epochs):
            order = self._random.permutation(len(x)).astype(np.int32)
            self._library.one_learning_epoch(self._network, _at(x), _at(y), *x.shape, _at(order))
        os.dup2(terminal, 1)
        os.close(terminal)

    def predict(self, x: np.ndarray) -> None:
        x, outputs = np.ascontiguousarray(x, np.float64), np.empty((3, len(x)))
        self._library.predict(self._network, _at(x), *map(_at, outputs), *x.shape)


def _at(array: np.ndarray) -> Any:
    return array.ctypes.data_as(ctypes.c_void_p)
