"""From a layer and its entry on the tape to what ADF's step takes, with the right way to sum its rows' squares."""

import functools

import torch
from torch import Tensor

from aebgpu.kernels.adf_step import Posterior, Rows
from aebgpu.nn import Embedding, MomentLayer
from aebgpu.ops.layers.adf_step import Layer, expanded_squares
from aebgpu.ops.layers.tape import Entry

_CHUNK = 2**24  # elements of per-row gradients held at once


def rows_of(layer: MomentLayer, entry: Entry) -> Rows:
    mean, var, out_var = entry.values
    rows = Rows(mean, var, out_var, entry.gradients[0].contiguous(), entry.gradients[1].contiguous())
    if rows.d_mean.ndim == -layer.channel_dim:  # one row, given without a batch dimension
        return Rows(*(None if tensor is None else tensor[None] for tensor in rows))  # type: ignore[arg-type]
    return rows


def trained_part(layer: MomentLayer, rows: Rows | None) -> Layer | None:
    """None if the layer has no gradients."""
    pairs = [(mean, log_var, mean.grad, log_var.grad) for mean, log_var in layer.posteriors()]
    trained = [d_mean is not None for _, _, d_mean, _ in pairs]
    if trained != [d_log_var is not None for _, _, _, d_log_var in pairs]:
        raise RuntimeError("ADF updates a mean and its variance together: freeze both or neither")
    if not any(trained):
        return None

    if isinstance(layer, Embedding):
        squares = functools.partial(_looked_up_squares, layer)
    elif rows is None or rows.d_mean.ndim == 2:
        squares = expanded_squares  # type: ignore[assignment]
    else:
        squares = _explicit_squares  # type: ignore[assignment]
    if all(trained):
        return Layer([Posterior(*pair) for pair in pairs], rows, layer.transform, squares)  # type: ignore[arg-type]

    def masked_squares(part: Layer, seen: Rows) -> list[Tensor]:
        return [square * is_trained for square, is_trained in zip(squares(part, seen), trained, strict=True)]

    posteriors = [
        Posterior(*pair) if is_trained else Posterior(*pair[:2], *[torch.zeros_like(pair[0])] * 2)  # type: ignore[arg-type]
        for pair, is_trained in zip(pairs, trained, strict=True)
    ]
    return Layer(posteriors, rows, layer.transform, masked_squares)


def _explicit_squares(layer: Layer, rows: Rows) -> list[Tensor]:
    """Where a row meets a weight at many positions, its gradients there add up before the square."""

    def linearised(means: list[Tensor], mean: Tensor, d_mean: Tensor, *uncertain: Tensor) -> Tensor:
        total = (d_mean * layer.transform(mean, *means)).sum()
        if uncertain:
            var, d_var = uncertain
            total = total + (d_var * layer.transform(var, means[0].square())).sum()
        return total

    means = [posterior.mean.detach() for posterior in layer.posteriors]
    by_row = (rows.mean, rows.d_mean, *(() if rows.var is None else (rows.var, rows.d_var)))
    gradients_of = torch.func.vmap(torch.func.grad(linearised), in_dims=(None, *[0] * len(by_row)))
    totals = [torch.zeros_like(mean) for mean in means]
    chunk = max(_CHUNK // means[0].numel(), 1)
    for first in range(0, rows.mean.shape[0], chunk):
        gradients = gradients_of(means, *(tensor[first : first + chunk] for tensor in by_row))
        totals = [total + gradient.square().sum(0) for total, gradient in zip(totals, gradients, strict=True)]
    return totals


def _looked_up_squares(embedding: Embedding, layer: Layer, rows: Rows) -> list[Tensor]:
    """(Σ δ)², over the positions of a row that hold one index, is the sum over those positions of δ Σ δ."""
    indices = rows.mean[..., None].flatten(1)
    deltas = embedding.without_padding(rows.mean, rows.d_mean).reshape(*indices.shape, embedding.embedding_dim)
    is_same = indices[:, :, None] == indices[:, None, :]
    shares = deltas * (is_same.to(deltas.dtype) @ deltas)
    return [torch.zeros_like(layer.posteriors[0].mean).index_add(0, indices.flatten(), shares.flatten(0, 1))]
