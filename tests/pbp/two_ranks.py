"""One of two gloo ranks on loopback, with uneven shards: `two_ranks.py FOLDER RANK`."""

import os
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch.distributed

sys.path.insert(0, str(Path(__file__).parents[2]))

from aebgpu import PBPClassifier, PBPRegressor
from aebgpu.kernels.stack import Visits
from aebgpu.ops.pbp.minibatch import minibatch
from aebgpu.pbp.training import feed
from aebgpu.pbp.training.ranks import Ranks
from tests import networks

folder, rank = Path(sys.argv[1]), int(sys.argv[2])
os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
torch.set_num_threads(1)
torch.distributed.init_process_group("gloo", init_method=(folder / "store").as_uri(), rank=rank, world_size=2)

# One step on two shards is the step on all the rows.
(whole, visits), (shared, _) = (networks.problem(networks.ODD_SHAPES[2], [50]) for _ in range(2))
batches = networks.batches([[0, 50]])
minibatch(whole, visits, 0, batches)
own = visits.rows[0]._replace(seed=-1, first=visits.rows[0].first + 37 * rank, count=13 if rank else 37)
own_batches = networks.batches([[0, own.count]])
minibatch(shared, Visits([own._replace(first=own.first % len(own.x))]), 0, own_batches, torch.distributed.all_reduce)
torch.testing.assert_close(shared[1:], whole[1:], rtol=1e-4, atol=1e-6)

rows, shard = np.load(folder / "rows.npz"), slice(3000, None) if rank else slice(3000)
X, y = rows["X"][shard], rows["y"][shard]
options = {"hidden_layer_sizes": 50, "n_epochs": 6, "n_estimators": 3, "batch_size": 64}
options |= {"distributed": True, "device": "cpu"}
feed.CHUNK_NUMBERS = 2**17  # the larger shard needs two chunks
feed._RUN_NUMBERS = 32
PBPRegressor(random_state=rank, checkpoint=folder / "checkpoint", **options).fit(X, y).save(folder / f"model{rank}")

classifier = PBPClassifier(**options).fit(X, np.full(len(X), "high" if rank else "low"))
assert classifier.classes_.tolist() == ["high", "low"]
assert np.mean((classifier.predict(rows["X"]) == "high") == (np.arange(4000) >= 3000)) > 0.88

# Each rank has cities of its own, in its own library.
table = pd.read_pickle(folder / "table")
table = table[table.city.isin(["Oslo", "Lima"]) != rank]
prices = table.pop("price").to_numpy()
frame = pl.from_pandas(table) if rank else table
options |= {"hidden_layer_sizes": "auto", "n_epochs": 3}
PBPRegressor(random_state=0, **options).fit(frame, prices).save(folder / f"of_table{rank}")

options |= {"hidden_layer_sizes": 5, "n_epochs": 2}
notes = pd.DataFrame({"note": ["a", "b"] * 20 if rank else np.nan, "x": X[:40, 0]})
assert PBPRegressor(**options).fit(notes, y[:40]).column_kinds_["note"] == "category of 2 values"

stream = PBPRegressor(**options).partial_fit(frame[:5], prices[:5])
stream.partial_fit(table[5:50].assign(city=f"city {rank}"), prices[5:50])
assert stream.model_.columns.used[2].names[-2:] == ("city 0", "city 1")
grouped = PBPRegressor(**options).fit(X[:200], y[:200], groups=np.arange(200) % 40)
for model, new in [(stream, pd.read_pickle(folder / "table")[:20]), (grouped, rows["X"][:20])]:
    np.testing.assert_array_equal(*Ranks(distributed=True).gather(model.predict(new, return_std=True)))

for model, data, message in [
    (PBPRegressor(**options), (notes.assign(note=["a", 1.5][rank]), y[:40]), "disagree on the type of column 'note'"),
    (PBPRegressor(**options), (notes.assign(x=[0, "a"] * 20 if rank else 1), y[:40]), "Rank 1 .* Column 'x'"),
    (PBPRegressor(**options), (pd.DataFrame(X) if rank else X, y), "disagree on use of a DataFrame"),
    (PBPRegressor(**options), (X, y, None, y if rank else None), "disagree on use of groups"),
    (PBPRegressor(**options), (X, y, None, np.zeros(len(y))), "only one group"),
    (PBPRegressor(**options), (X * [1, np.inf][rank], y), "Rank 1 failed with ValueError: X contains infinity"),
    (PBPRegressor(**options), (X[:, rank:], y), "disagree on features: rank 0 has 4, but rank 1 has 3"),
    (PBPRegressor(**options | {"hidden_layer_sizes": 5 + rank}), (X, y), "disagree on hidden_layer_sizes"),
    (PBPRegressor(**options), (X, y * (np.nan if rank else 1)), "Rank 1 failed with ValueError: y contains NaN"),
    (PBPRegressor(**options | {"n_epochs": rank}), (X, y), "Rank 0 failed with ValueError: n_epochs"),
    (PBPRegressor(random_state=-rank, **options), (X, y), "Rank 1 failed with ValueError: Seed"),
]:
    with pytest.raises(ValueError, match=message):
        model.fit(*data)

load_chunk = feed.Feed._load


def unreadable(self, chunk):
    if chunk and rank:
        raise OSError("the disk is gone")
    return load_chunk(self, chunk)


feed.Feed._load = unreadable
with pytest.raises(ValueError, match="Rank 1 failed with OSError: the disk is gone"):
    PBPRegressor(**options).fit(X, y)
with pytest.raises(ValueError, match="disagree on classes"):
    PBPClassifier(**options).partial_fit(X, y > 100, classes=[False, True] if rank else None)
torch.distributed.destroy_process_group()
