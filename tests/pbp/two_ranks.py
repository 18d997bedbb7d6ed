"""One of two gloo ranks on loopback, with uneven shards: `two_ranks.py FOLDER RANK`."""

import os
import sys
from pathlib import Path

import numpy as np
import pytest
import torch.distributed

sys.path.insert(0, str(Path(__file__).parents[2]))

from aebgpu import PBPClassifier, PBPRegressor
from aebgpu.kernels.stack import Visits
from aebgpu.ops.pbp.minibatch import minibatch
from aebgpu.pbp import feed
from tests import networks

folder, rank = Path(sys.argv[1]), int(sys.argv[2])
os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
torch.set_num_threads(1)
torch.distributed.init_process_group("gloo", init_method=(folder / "store").as_uri(), rank=rank, world_size=2)

# One step on two shards is the step on all the rows.
(whole, visits), (shared, _) = (networks.problem(networks.ODD_SHAPES[2], [50]) for _ in range(2))
minibatch(whole, visits, 0, torch.tensor([[0, 50]]))
minibatch(shared, Visits(visits.rows), 0, torch.tensor([[37, 50] if rank else [0, 37]]), torch.distributed.all_reduce)
torch.testing.assert_close(shared[1:], whole[1:], rtol=1e-4, atol=1e-6)

rows, shard = np.load(folder / "rows.npz"), slice(3000, None) if rank else slice(3000)
X, y = rows["X"][shard], rows["y"][shard]
options = {"n_epochs": 6, "n_estimators": 3, "batch_size": 64, "distributed": True, "device": "cpu"}
feed.CHUNK_NUMBERS, feed._RUN_NUMBERS = 10_000, 32  # the larger shard needs two chunks
PBPRegressor(random_state=rank, checkpoint=folder / "checkpoint", **options).fit(X, y).save(folder / f"model{rank}")

classifier = PBPClassifier(**options).fit(X, np.full(len(X), "high" if rank else "low"))
assert classifier.classes_.tolist() == ["high", "low"]
assert np.mean((classifier.predict(rows["X"]) == "high") == (np.arange(4000) >= 3000)) > 0.88

for model, data, message in [
    (PBPRegressor(**options), (X[:, rank:], y), "disagree on features: rank 0 has 4, but rank 1 has 3"),
    (PBPRegressor((5 + rank,), **options), (X, y), "disagree on hidden_layer_sizes"),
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
