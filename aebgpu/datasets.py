"""The papers' data sets: download, checksum, cache and splits."""

import gzip
import operator
import os
import tempfile
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
import pooch

from aebgpu.files import replacing

__all__ = ["N_SPLITS", "UCI", "Split", "load"]

UCI = ("boston", "concrete", "energy", "kin8nm", "naval", "power", "protein", "wine", "yacht")
"""The nine smaller regression sets of the PBP paper."""

N_SPLITS = dict.fromkeys(UCI, 20) | {"protein": 5, "year": 1, "mnist": 1, "sarcos": 1}
"""Every data set's name, with its number of splits."""

YEAR_TRAINING_ROWS = 463_715

_Arrays = dict[str, np.ndarray]


class Split(NamedTuple):
    """The training rows and the test rows."""

    X: np.ndarray
    y: np.ndarray
    X_test: np.ndarray
    y_test: np.ndarray


def load(name: str, split: int = 0, data_home: str | os.PathLike[str] | None = None) -> Split:
    """One split of a data set, unscaled. What the cache lacks is downloaded.

    Parameters
    ----------
    name : str
        A key of `N_SPLITS`.
    split : int, default=0
        Below `N_SPLITS[name]`.
    data_home : path, optional
        The cache's folder. By default `$AEBGPU_DATA`, or else the user's cache folder.

    Returns
    -------
    Split
        `X, y, X_test, y_test`. MNIST's images are (n, 28, 28) bytes. SARCOS has seven targets, and its test rows are
        dropped from its training rows.
    """
    if name not in N_SPLITS:
        raise ValueError(f"There is no data set {name!r}. Choose from {', '.join(N_SPLITS)}.")
    if not 0 <= operator.index(split) < N_SPLITS[name]:
        raise ValueError(f"{name} has splits 0 to {N_SPLITS[name] - 1}, not {split}.")
    home = Path(data_home or os.environ.get("AEBGPU_DATA") or pooch.os_cache("aebgpu")).expanduser()
    if name == "sarcos":
        return _sarcos(home)
    if name in UCI:
        x, y, test_rows = _cached(home / "uci", name, "x", "y", "test_rows")
        test = test_rows[split]
        return Split(np.delete(x, test, axis=0), np.delete(y, test), x[test], y[test])
    return Split(*_cached(home, name, "x_train", "y_train", "x_test", "y_test"))


def _sarcos(home: Path) -> Split:
    x, y, in_test = _cached(home, "sarcos_train", "x", "y", "in_test")
    return Split(x[~in_test], y[~in_test], *_cached(home, "sarcos_test", "x", "y"))


def _cached(folder: Path, name: str, *keys: str) -> list[np.ndarray]:
    path = folder / f"{name}.npz"
    if not path.exists():
        _download(name, path)
    try:
        with path.open("rb") as file, np.load(file) as arrays:
            return [arrays[key] for key in keys]
    except (ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
        raise ValueError(f"The cached file {path} is damaged. Remove it to download it again.") from error


def _download(name: str, path: Path) -> None:
    checksums, convert = _SOURCES[name]
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as draft, tempfile.TemporaryDirectory() as folder:
        originals = []
        for url, checksum in checksums.items():
            try:
                originals.append(Path(pooch.retrieve(url, checksum, url.rpartition("/")[2], folder)))
            except (OSError, ValueError) as error:  # pooch reports a wrong checksum as a ValueError
                raise OSError(
                    f"Could not download {name} from {url}: {error} "
                    "Try again, or set data_home or AEBGPU_DATA to a folder that holds it."
                ) from error
        np.savez(draft, **convert(*originals))  # type: ignore[arg-type]


def _paper_test_rows(n_rows: int, n_splits: int) -> np.ndarray:
    """The PBP paper's splits: the last tenth of successive permutations from one legacy generator."""
    generator = np.random.RandomState(1)
    return np.array([generator.permutation(n_rows)[round(0.9 * n_rows) :] for _ in range(n_splits)], dtype=np.int32)


def _read_sheet(file: IO[bytes]) -> np.ndarray:
    try:
        import pandas as pd

        # Energy's sheet has blank rows and columns after its data.
        return pd.read_excel(file).dropna(how="all").dropna(how="all", axis=1).to_numpy(np.float64)
    except ImportError as error:
        raise ImportError(
            "This data set is a spreadsheet. Run `pip install pandas openpyxl xlrd` to read it."
        ) from error


def _read_table(path: Path, read: Callable[[IO[bytes]], np.ndarray], member: str | None = None) -> np.ndarray:
    with (zipfile.Path(path, member) if member else path).open("rb") as file:
        return read(file)


def _convert_year(path: Path) -> _Arrays:
    table = _read_table(path, partial(np.loadtxt, delimiter=",", dtype=np.float32), "YearPredictionMSD.txt")
    train, test = np.split(table, [YEAR_TRAINING_ROWS])
    return {"x_train": train[:, 1:], "y_train": train[:, 0], "x_test": test[:, 1:], "y_test": test[:, 0]}


def _convert_sarcos(path: Path) -> _Arrays:
    from scipy.io import loadmat

    table = loadmat(path)[path.stem].astype(np.float32)
    return {"x": table[:, :21], "y": table[:, 21:]}


def _convert_sarcos_training(path: Path) -> _Arrays:
    arrays = _convert_sarcos(path)
    return arrays | {"in_test": np.arange(len(arrays["x"])) % 10 == 0}  # the official test file repeats these rows


def _convert_mnist(*paths: Path) -> _Arrays:
    x, y, x_test, y_test = (np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8) for path in paths)
    images, labels = slice(16, None), slice(8, None)  # what follows the IDX headers
    return {
        "x_train": x[images].reshape(-1, 28, 28),
        "y_train": y[labels],
        "x_test": x_test[images].reshape(-1, 28, 28),
        "y_test": y_test[labels],
    }


class _Source(NamedTuple):
    checksums: dict[str, str]
    """The SHA-256 of the file at each address."""
    convert: Callable[..., _Arrays]
    """From those files to the arrays of the cache."""


def _uci(
    name: str,
    url: str,
    checksum: str,
    read: Callable[[IO[bytes]], np.ndarray],
    *,
    member: str | None = None,
    features: slice = np.s_[:-1],
    target: int = -1,
) -> dict[str, _Source]:
    def convert(path: Path) -> _Arrays:
        table = _read_table(path, read, member)
        test_rows = _paper_test_rows(len(table), N_SPLITS[name])
        return {"x": table[:, features], "y": table[:, target], "test_rows": test_rows}

    return {name: _Source({url: checksum}, convert)}


_UCI_SITE = "https://archive.ics.uci.edu/ml/machine-learning-databases"
_GPML_SITE = "http://www.gaussianprocess.org/gpml/data"
_MNIST_SITE = "https://ossci-datasets.s3.amazonaws.com/mnist"
_read_csv = partial(np.loadtxt, delimiter=",", skiprows=1)

_SOURCES = {
    **_uci(
        "boston",
        f"{_UCI_SITE}/housing/housing.data",
        "baadf72995725d76efe787b664e1f083388c79ba21ef9a7990d87f774184735a",
        np.loadtxt,
    ),
    **_uci(
        "concrete",
        f"{_UCI_SITE}/concrete/compressive/Concrete_Data.xls",
        "710076c66b9ca3f8050e7942f3dcbdbe04013534daeb0077ffd3079a52d8e0c4",
        _read_sheet,
    ),
    **_uci(
        "energy",
        f"{_UCI_SITE}/00242/ENB2012_data.xlsx",
        "0089fcffc1415e41e2ff63730cca5280efe54fc43d722dfde1b0aaa808e35dc4",
        _read_sheet,
        features=np.s_[:8],
        target=8,
    ),
    **_uci(
        "kin8nm",
        "https://www.openml.org/data/get_csv/3626/dataset_2175_kin8nm.arff",
        "7b9bf0301ac936d88122557a151e1ba8f1ebc278fcf46d9f3c6d462debdbc8ad",
        _read_csv,
    ),
    **_uci(
        "naval",
        f"{_UCI_SITE}/00316/UCI%20CBM%20Dataset.zip",
        "91a3815da80b5ab7e2d5b82ac82f1c2cbf89182c7a65bcdf240db1e014423cb9",
        np.loadtxt,
        member="UCI CBM Dataset/data.txt",
        features=np.s_[:16],
        target=16,
    ),
    **_uci(
        "power",
        f"{_UCI_SITE}/00294/CCPP.zip",
        "cc7b2a4977c0a44e8221c91d9a7e5746b3c68186cff7e5c61c70af6432b98c7a",
        _read_sheet,
        member="CCPP/Folds5x2_pp.xlsx",
    ),
    **_uci(
        "protein",
        f"{_UCI_SITE}/00265/CASP.csv",
        "4277cfcb4e91a181746cbc654f001b57951c9e6a80f4f795fdb5c807e0848f40",
        _read_csv,
        features=np.s_[1:],
        target=0,
    ),
    **_uci(
        "wine",
        f"{_UCI_SITE}/wine-quality/winequality-red.csv",
        "4a402cf041b025d4566d954c3b9ba8635a3a8a01e039005d97d6a710278cf05e",
        partial(_read_csv, delimiter=";"),
    ),
    **_uci(
        "yacht",
        f"{_UCI_SITE}/00243/yacht_hydrodynamics.data",
        "00dfecc0fc01ddd4c90b558a3ac11b246df8ebcfea130724223475a9a67f0ea1",
        np.loadtxt,
    ),
    "year": _Source(
        {
            "https://archive.ics.uci.edu/static/public/203/yearpredictionmsd.zip": (
                "06f801af323bb7798e800583acce4ea1ed2697ac12c23f4424aea0a7a3d09e11"
            )
        },
        _convert_year,
    ),
    "sarcos_train": _Source(
        {f"{_GPML_SITE}/sarcos_inv.mat": "b8a249733253ba6097372fedee7696833fcf30de42037d5b4a7227f21a6d1d97"},
        _convert_sarcos_training,
    ),
    "sarcos_test": _Source(
        {f"{_GPML_SITE}/sarcos_inv_test.mat": "161a59b5c3b4f4b404584323f181607b2acbe620eb134dc720760dc3f38f5cec"},
        _convert_sarcos,
    ),
    "mnist": _Source(
        {
            f"{_MNIST_SITE}/{part}-ubyte.gz": checksum
            for part, checksum in {
                "train-images-idx3": "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
                "train-labels-idx1": "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
                "t10k-images-idx3": "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
                "t10k-labels-idx1": "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
            }.items()
        },
        _convert_mnist,
    ),
}
