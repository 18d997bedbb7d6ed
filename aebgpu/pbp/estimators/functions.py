"""Functions drawn from a model's posterior."""

import functools
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from aebgpu.ops import devices
from aebgpu.ops.pbp.predict import predict_all
from aebgpu.ops.precision import product
from aebgpu.pbp.checks import seed_from, whole
from aebgpu.pbp.inputs import arrays
from aebgpu.pbp.inputs.arrays import CPU, Form
from aebgpu.pbp.likelihoods.base import collect
from aebgpu.pbp.model import Model
from aebgpu.pbp.modes import ordinary_tensors
from aebgpu.pbp.networks.draws import Sampler
from aebgpu.pbp.networks.ensemble import Run, in_torch

_MOST_DRAWN_OUTPUTS = 2**21


class _Drawn(NamedTuple):
    sampler: Sampler
    normals: Tensor


class Functions:
    """Call it on rows (..., columns) to get (draws, ...) or (draws, ..., outputs): noiseless targets, or probabilities.

    `sample_functions` returns it. A draw is the same function at every call, and differentiable in a tensor of rows.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from aebgpu import PBPRegressor
    >>> X, y = load_diabetes(return_X_y=True)
    >>> f = PBPRegressor(random_state=0).fit(X, y).sample_functions(100, random_state=0)
    >>> f
    Functions(n_samples=100)
    >>> f(X[:6].reshape(2, 3, 10)).shape
    (100, 2, 3)
    """

    def __init__(self, model: Model, count: int, random_state: Any, device: str | torch.device) -> None:
        self._model = model
        self._count = whole("n_samples", count, _MOST_DRAWN_OUTPUTS // model.likelihood.located)
        self._seed = seed_from(random_state)
        self._device = device
        self._drawn: dict[torch.device, _Drawn] = {}

    def __repr__(self) -> str:
        return f"Functions(n_samples={self._count})"

    @ordinary_tensors()
    def __call__(self, X: Any) -> Any:
        shape = X.shape if hasattr(X, "shape") else np.shape(X)
        rows = X if len(shape) == 2 else (X if hasattr(X, "reshape") else np.asarray(X)).reshape(-1, *shape[-1:])
        source = self._model.columns.source(rows)
        work = self._model.prediction_work(source.shape[0])
        model = self._model.to(devices.resolve_device(self._device, arrays.device_of(source), work))
        if model.device not in self._drawn:
            self._drawn[model.device] = self._draw(model)

        form = Form.of(X, source)
        if isinstance(source, Tensor) and source.requires_grad:
            own = torch.as_tensor(model.columns.read(source)).to(model.device)
            values = self._values(model, in_torch, own, model.inputs(own))
        else:
            values = self._values_by_block(model, source, form)
        return form.give(values.movedim(1, 0).reshape(self._count, *shape[:-1], *values.shape[2:]))

    def _draw(self, model: Model) -> _Drawn:
        generator = torch.Generator().manual_seed(self._seed)
        sampler = Sampler(model.ensemble, generator)
        normals = sampler.normals(model.likelihood.located, self._count, generator)
        return _Drawn(sampler, normals.to(model.device))

    def _values_by_block(self, model: Model, source: Any, form: Form) -> Tensor:
        sampler = self._drawn[model.device].sampler
        size = 8 * model.likelihood.located * (self._count + sampler.terms) + sampler.numbers_a_row
        forward = functools.partial(model.for_each_block, source, size=size)
        rows = source.shape[0]
        return collect(forward, rows, lambda block: [self._values(model, predict_all, *block)], form.device or CPU)[0]

    def _values(self, model: Model, run: Run, features: Tensor, inputs: Tensor) -> Tensor:
        """(rows, draws, ...)"""
        sampler, normals = self._drawn[model.device]
        parts = model.ensemble.parts(inputs, run)
        ignorance = model.ignorance.variance(features)
        outputs = model.ensemble.pool(parts).doubting(ignorance)
        factors = sampler.factors(inputs, parts, outputs, ignorance, model.likelihood.located)
        by_factor = normals.split([factor.shape[-1] for factor in factors], 1)
        own, doubt = (product(factor, each).permute(2, 1, 0) for factor, each in zip(factors, by_factor, strict=True))
        return model.likelihood.draws(outputs, own, doubt).movedim(0, 1)
