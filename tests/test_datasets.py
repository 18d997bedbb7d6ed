import functools
import gzip
import hashlib
import http.server
import threading
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.io import savemat

from aebgpu import datasets


@pytest.fixture
def site(tmp_path, monkeypatch):
    """`site(name, *writers)` serves a set's files from a loopback server. No real address is left to contact."""
    folder = tmp_path / "site"
    folder.mkdir()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    real, local = datasets._SOURCES, {}
    monkeypatch.setattr(datasets, "_SOURCES", local)
    monkeypatch.setenv("AEBGPU_DATA", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    def serve(name, *writers):
        paths = [folder / url.rpartition("/")[2].replace("%20", "_") for url in real[name].checksums]
        checksums = {}
        for path, write in zip(paths, writers, strict=True):
            write(path)
            url = f"http://127.0.0.1:{server.server_port}/{path.name}"
            checksums[url] = hashlib.sha256(path.read_bytes()).hexdigest()
        local[name] = real[name]._replace(checksums=checksums)
        return paths

    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield serve
        server.shutdown()


def numbers(n_columns):
    return np.arange(30.0 * n_columns).reshape(30, n_columns)


def text(path, table, **options):
    np.savetxt(path, table, comments="", **options)


def sheet(path, table):
    with path.open("wb") as file:
        pd.DataFrame(table).to_excel(file, index=False, engine="openpyxl")


def zipped(member, write):
    def write_archive(path, table):
        write(inner := path.with_name("member"), table)
        with zipfile.ZipFile(path, "w") as archive:
            archive.write(inner, member)

    return write_archive


csv = functools.partial(text, delimiter=",", header="names")


@pytest.mark.parametrize(
    ("name", "write", "n_columns", "features", "target"),
    [
        ("boston", text, 14, range(13), 13),
        ("concrete", sheet, 9, range(8), 8),
        ("energy", sheet, 10, range(8), 8),
        ("kin8nm", csv, 9, range(8), 8),
        ("naval", zipped("UCI CBM Dataset/data.txt", text), 18, range(16), 16),
        ("power", zipped("CCPP/Folds5x2_pp.xlsx", sheet), 5, range(4), 4),
        ("protein", csv, 10, range(1, 10), 0),
        ("wine", functools.partial(csv, delimiter=";"), 12, range(11), 11),
        ("yacht", text, 7, range(6), 6),
    ],
)
def test_uci_set_is_downloaded_once_and_split(site, name, write, n_columns, features, target):
    table = numbers(n_columns)
    (served,) = site(name, lambda path: write(path, table))
    datasets.load(name)
    served.unlink()
    X, y, X_test, y_test = datasets.load(name, datasets.N_SPLITS[name] - 1)
    assert (len(y), len(y_test)) == (27, 3)
    order = np.argsort(np.r_[y, y_test])
    np.testing.assert_array_equal(np.r_[X, X_test][order], table[:, features])
    np.testing.assert_array_equal(np.r_[y, y_test][order], table[:, target])


def test_year_is_split_at_the_official_row(site, monkeypatch):
    monkeypatch.setattr(datasets, "YEAR_TRAINING_ROWS", 25)
    table = numbers(91)
    site("year", lambda path: zipped("YearPredictionMSD.txt", functools.partial(text, delimiter=","))(path, table))
    expected = table[:25, 1:], table[:25, 0], table[25:, 1:], table[25:, 0]
    np.testing.assert_equal(tuple(datasets.load("year")), expected)


def test_sarcos_training_rows_leave_out_the_test_rows(site):
    table = numbers(28)
    site("sarcos_train", lambda path: savemat(path, {"sarcos_inv": table}))
    site("sarcos_test", lambda path: savemat(path, {"sarcos_inv_test": table[::10]}))
    X, y, X_test, y_test = datasets.load("sarcos")
    assert y.shape == (27, 7)
    np.testing.assert_array_equal(np.c_[X, y], np.delete(table, np.s_[::10], axis=0))
    np.testing.assert_array_equal(np.c_[X_test, y_test], table[::10])


def test_mnist_is_read_from_idx_files(site):
    generator = np.random.default_rng(0)
    arrays = tuple(generator.integers(10, size=shape, dtype=np.uint8) for shape in [(5, 28, 28), 5, (2, 28, 28), 2])

    def write(array, path):
        header = np.array([0x800 + array.ndim, *array.shape], ">u4")
        path.write_bytes(gzip.compress(header.tobytes() + array.tobytes()))

    site("mnist", *(functools.partial(write, array) for array in arrays))
    np.testing.assert_equal(tuple(datasets.load("mnist")), arrays)


@pytest.mark.parametrize(("spoil", "cause"), [(lambda path: path.write_text("1 2"), "SHA256"), (Path.unlink, "404")])
def test_failed_download_caches_nothing(site, tmp_path, spoil, cause):
    (served,) = site("yacht", lambda path: text(path, numbers(7)))
    spoil(served)
    with pytest.raises(OSError, match=f"Could not download yacht.*{cause}"):
        datasets.load("yacht")
    assert not list((tmp_path / "cache" / "uci").iterdir())


def test_bad_requests_name_the_cause(site, tmp_path):
    with pytest.raises(ValueError, match="Choose from boston"):
        datasets.load("paris")
    for split in (-1, 5):
        with pytest.raises(ValueError, match="splits 0 to 4"):
            datasets.load("protein", split)
    (tmp_path / "year.npz").write_bytes(b"PK\x03\x04 cut short")
    with pytest.raises(ValueError, match="damaged"):
        datasets.load("year", data_home=tmp_path)


@pytest.mark.parametrize("name", datasets.UCI)
def test_computed_splits_are_the_published_ones(public_files, name):
    with np.load(public_files / "data" / "uci" / f"{name}.npz") as published:
        computed = datasets._paper_test_rows(len(published["y"]), datasets.N_SPLITS[name])
        np.testing.assert_array_equal(computed, published["test_rows"])


@pytest.mark.parametrize(("name", "file"), [("boston", "housing.data"), ("wine", "winequality-red.csv")])
def test_published_file_converts_to_the_published_split(public_files, request, name, file):
    original = (public_files / "files" / file).read_bytes()
    request.getfixturevalue("site")(name, lambda path: path.write_bytes(original))
    np.testing.assert_equal(datasets.load(name, 3), datasets.load(name, 3, public_files / "data"))
