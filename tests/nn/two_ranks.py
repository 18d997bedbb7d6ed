"""Two gloo ranks that train on their own rows of `problem()`: `python -m tests.nn.two_ranks FOLDER`."""

import gc
import os
import sys
from pathlib import Path

import torch
from torch import distributed
from torch.nn.parallel import DistributedDataParallel

from aebgpu import nn, optim


def problem():
    torch.manual_seed(0)
    net = torch.nn.Sequential(nn.Conv2d(1, 2, 2), nn.ReLU(), nn.Flatten(), nn.LinearReLU(8, 5), nn.Linear(5, 1))
    return net.double(), nn.GaussianLikelihood().double(), torch.randn(41, 1, 3, 3).double(), torch.randn(41).double()


def train(wrap, rows):
    net, likelihood, x, y = problem()
    optimizer, wrapped = optim.ADF(net, likelihood), wrap(net)
    for _ in range(3):
        optimizer.zero_grad()
        (-likelihood(wrapped(x[rows]), y[rows]).sum()).backward()
        optimizer.step()
    return [net.state_dict(), likelihood.state_dict()]


def run(rank, folder):
    distributed.init_process_group("gloo", init_method=(folder / "store").as_uri(), rank=rank, world_size=2)
    torch.save(train(DistributedDataParallel, [slice(1), slice(1, None)][rank]), folder / f"{rank}.pt")
    gc.collect()  # a wrapper that outlives the group joins gloo's threads while they wait for the GIL
    distributed.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    torch.multiprocessing.start_processes(run, (Path(sys.argv[1]),), nprocs=2, start_method="fork")
