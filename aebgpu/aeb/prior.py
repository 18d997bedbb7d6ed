"""The matrix-normal prior of Zhao, Tsai, Salakhutdinov and Gordon's "Approximate Empirical Bayes"."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from aebgpu.aeb.attachment import Attachment
from aebgpu.aeb.plot import plot_correlations
from aebgpu.aeb.state import Precisions, overwrite
from aebgpu.aeb.update import updated_precisions
from aebgpu.aeb.weights import Layer, Layers, find_weights
from aebgpu.ops.linalg.inv_threshold import Bounds, checked_bounds
from aebgpu.ops.linalg.kron_penalty import kron_penalty
from aebgpu.ops.linalg.lowrank import Precision, dense, diagonal, from_parts, inverse, log_determinant, parts
from aebgpu.optim import ADF

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class MatrixNormalPrior(nn.Module):
    """A prior W ~ MN(0, Ω_r⁻¹, Ω_c⁻¹) on each p × d weight, with precisions that are learned from the weight.

    Training minimises the loss plus strength · Σ [tr(Ω_r W Ω_c Wᵀ) − d log det Ω_r − p log det Ω_c]: the weights by
    gradient steps on `penalty()`, and the precisions in closed form by `update()`. `attach` does both.

    The prior holds the precisions, and only refers to the weights.

    Parameters
    ----------
    layers : torch.nn.Module, or a list or a dict of modules and tensors
        A model, whose linear and convolutional layers are taken, or the layers and weights themselves. A weight of
        shape (p, ...) is read as p × d. Biases are left out.
    strength : float, default 1e-4
        The paper's λ. Choose it on validation rows, since the best value depends on the scale of the loss.
    bounds : pair of float, default (1e-3, 1e3)
        The range (u, v) of each precision's eigenvalues.

    Attributes
    ----------
    names : list of str
        The layers under the prior.

    Examples
    --------
    >>> import torch
    >>> from aebgpu import MatrixNormalPrior
    >>> x = torch.randn(100, 30)
    >>> y = x @ torch.randn(30, 3) @ torch.randn(3, 40)
    >>> model = torch.nn.Linear(30, 40)
    >>> optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    >>> prior = MatrixNormalPrior(model, strength=3e-4)
    >>> attachment = prior.attach(optimizer, update_every=10)
    >>> for step in range(20):
    ...     optimizer.zero_grad()
    ...     torch.nn.functional.mse_loss(model(x), y).backward()
    ...     optimizer.step()
    >>> [tuple(covariance.shape) for covariance in prior.covariances(model)]
    [(40, 40), (30, 30)]
    """

    def __init__(self, layers: Layers, *, strength: float = 1e-4, bounds: Bounds = (1e-3, 1e3)) -> None:
        super().__init__()
        if not 0 <= strength < math.inf:
            raise ValueError(f"strength must be a finite number that is not negative, not {strength!r}")
        self.strength = strength
        self.bounds = checked_bounds(bounds)
        lower, upper = self.bounds
        self._weights = find_weights(layers)
        self._states = [Precisions(weight, start=min(max(1.0, lower), upper)) for weight in self._weights]
        self.layers = nn.ModuleList(self._states)
        self._attachments: list[Attachment] = []
        self._steps = 0

    @property
    def names(self) -> list[str]:
        """The layers under the prior, by their paths in the model or their places in the list."""
        return [weight.name for weight in self._weights]

    def penalty(self) -> Tensor:
        """strength · Σ tr(Ω_r W Ω_c Wᵀ), or its posterior expectation on moment layers. Add it to the loss."""
        return self._penalty(range(len(self._weights)))

    def objective(self) -> Tensor:
        """The prior's whole term in the paper's equation 7, in float64. No `update()` raises it."""
        means, rows, columns = self._read(everything := range(len(self._weights)))
        total = self._penalty(everything, torch.float64)
        for mean, row, column in zip(means, rows, columns, strict=True):
            p, d = mean.flatten(1).shape
            total = total - self.strength * (d * log_determinant(row) + p * log_determinant(column))
        return total

    @torch.compiler.disable
    @torch.no_grad()
    def update(self) -> None:
        """Set each Ω_r, and then each Ω_c, to the best for the present weights. If one fails, none changes.

        Raises
        ------
        ValueError
            If a weight is not finite.
        torch.linalg.LinAlgError
            If the solver does not converge.
        """
        means, rows, columns = self._read(range(len(self._weights)))
        variances = [weight.var for weight in self._weights]
        new_rows, new_columns, failed = updated_precisions(means, variances, rows, columns, self.bounds)
        for index in failed:
            if not all(x is None or x.isfinite().all() for x in (means[index], variances[index])):
                raise ValueError(f"Layer {self.names[index]!r} has NaN or infinite weights. No precision was changed.")
        if failed:
            name = self.names[failed[0]]
            raise torch.linalg.LinAlgError(f"The solver did not converge on layer {name!r}. No precision was changed.")
        overwrite(rows + columns, new_rows + new_columns)

    def attach(self, optimizer: Optimizer, *, update_every: int = 100) -> Attachment:
        """Make each `optimizer.step()` add the penalty's gradient first, and every `update_every`-th one `update()`.

        The loss must then leave `penalty()` out.

        Parameters
        ----------
        optimizer : torch.optim.Optimizer
            A gradient optimizer that holds some of the weights.
        update_every : int, default 100

        Returns
        -------
        Attachment
            Its `remove()` detaches the prior.
        """
        if not isinstance(update_every, int) or update_every < 1:
            raise ValueError(f"update_every must be a whole number of steps, at least 1, not {update_every!r}")
        if isinstance(optimizer, ADF):
            raise TypeError("ADF absorbs rows and takes no penalty. Use the prior with a gradient optimizer like Adam.")
        if any(attachment.optimizer is optimizer for attachment in self._attachments):
            raise ValueError("The prior is attached to this optimizer already, and would count twice.")
        held = {tensor for group in optimizer.param_groups for tensor in group["params"]}
        if not any(tensor in held for weight in self._weights for tensor in weight.sources()):
            raise ValueError("The optimizer holds none of the prior's weights.")

        def count_step() -> None:
            self._steps += 1
            if self._steps % update_every == 0:
                self.update()

        self._attachments.append(Attachment(optimizer, self._trained_penalty, count_step))
        return self._attachments[-1]

    def precisions(self, layer: Layer | str) -> tuple[Precision, Precision]:
        """Copies of a layer's Ω_r and Ω_c, as they are stored.

        Parameters
        ----------
        layer : torch.nn.Module, Tensor or str
            The layer, its weight, or one of `names`.

        Returns
        -------
        rows, columns : Tensor or linalg.LowRank
            p × p and d × d, in float64. The longer side's is a `LowRank`, except on a moment layer.
        """
        index = next((i for i, weight in enumerate(self._weights) if weight.is_that_of(layer)), None)
        if index is None:
            raise ValueError(f"That layer is not under the prior, which covers {self.names}.")
        _, rows, columns = self._read([index])
        row, column = (from_parts([part.clone() for part in parts(matrix)]) for matrix in rows + columns)
        return row, column

    def covariances(self, layer: Layer | str) -> tuple[Tensor, Tensor]:
        """A layer's Ω_r⁻¹ and Ω_c⁻¹, written out.

        Parameters
        ----------
        layer : torch.nn.Module, Tensor or str
            The layer, its weight, or one of `names`.

        Returns
        -------
        rows, columns : Tensor
            (p, p) and (d, d), in float64.
        """
        rows, columns = self.precisions(layer)
        return dense(inverse(rows)), dense(inverse(columns))

    def plot(self, layer: Layer | str, *, max_size: int = 512) -> "Figure":
        """Draw the correlations between a layer's rows, and those between its columns.

        Parameters
        ----------
        layer : torch.nn.Module, Tensor or str
            The layer, its weight, or one of `names`.
        max_size : int, default 512
            Only so many of the first rows and columns are drawn.

        Returns
        -------
        matplotlib.figure.Figure
        """
        return plot_correlations(*self.precisions(layer), max_size)

    def _read(self, indices: Sequence[int]) -> tuple[list[Tensor], list[Precision], list[Precision]]:
        means = [self._weights[index].mean for index in indices]
        rows = []
        columns = []
        device = means[0].device
        for index, mean in zip(indices, means, strict=True):
            state = self._states[index]
            if mean.shape != state.weight_shape or mean.device != device:
                raise ValueError(
                    f"Layer {self.names[index]!r} is {tuple(mean.shape)} on {mean.device}, but the prior needs "
                    f"{tuple(state.weight_shape)} on {device}. Make one prior for each device, and anew after resizing."
                )
            row, column = state.read(device)
            rows.append(row)
            columns.append(column)
        return means, rows, columns

    def _penalty(self, indices: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
        means, rows, columns = self._read(indices)
        weights = means if dtype is None else [mean.to(dtype) for mean in means]
        total = kron_penalty(weights, rows, columns, self.strength)
        for index, row, column in zip(indices, rows, columns, strict=True):
            if (var := self._weights[index].var) is not None:
                expected = diagonal(row) @ var.flatten(1).double() @ diagonal(column)
                total = total + (self.strength * expected).to(total.dtype)
        return total

    def _trained_penalty(self, trained: set[Tensor]) -> tuple[Tensor, list[Tensor]] | None:
        sources = [[tensor for tensor in weight.sources() if tensor in trained] for weight in self._weights]
        indices = [index for index, tensors in enumerate(sources) if tensors]
        if not indices or not (penalty := self._penalty(indices)).requires_grad:
            return None
        return penalty, list(dict.fromkeys(tensor for tensors in sources for tensor in tensors))

    def extra_repr(self) -> str:
        return f"{self.names}, strength={self.strength}, bounds={self.bounds}"

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self._steps)

    def set_extra_state(self, state: Tensor) -> None:
        self._steps = int(state)

    def __getstate__(self) -> dict[str, Any]:
        """A copy is attached to nothing, as a copied optimizer has no hooks."""
        return super().__getstate__() | {"_attachments": []}

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        """Refuse a state of other shapes as a whole. torch would load the parts that fit."""
        given = {key: tuple(value.shape) for key, value in state_dict.items() if key.startswith(f"{prefix}layers.")}
        needed = {key: tuple(value.shape) for key, value in self.named_buffers(prefix.removesuffix("."))}
        if given and given != needed:
            key = next(key for key in needed | given if given.get(key) != needed.get(key))
            raise RuntimeError(
                f"The state is that of a prior on other shapes: {key} is {given.get(key, 'absent')} there and "
                f"{needed.get(key, 'absent')} here. No precision was changed."
            )
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
