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

    Args:
        layers: A model, whose linear and convolutional layers are taken; or layers and weights in a list or a dict.
            A weight of shape (p, ...) is read as p × d. Biases are left out.
        strength: The paper's λ.
        bounds: The range (u, v) of each precision's eigenvalues.

    The prior holds the precisions, and only refers to the weights.
    """

    def __init__(self, layers: Layers, *, strength: float = 1e-4, bounds: Bounds = (1e-3, 1e3)) -> None:
        super().__init__()
        if not 0 <= strength < math.inf:
            raise ValueError(f"strength must be a finite number that is not negative, not {strength!r}")
        self.strength = strength
        self.bounds = lower, upper = checked_bounds(bounds)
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
        """Set each Ω_r, and then each Ω_c, to the best for the present weights. If one fails, none changes."""
        means, rows, columns = self._read(range(len(self._weights)))
        variances = [weight.var for weight in self._weights]
        new_rows, new_columns, failed = updated_precisions(means, variances, columns, self.bounds)
        for index in failed:
            if not all(x is None or x.isfinite().all() for x in (means[index], variances[index])):
                raise ValueError(f"Layer {self.names[index]!r} has NaN or infinite weights. No precision was changed.")
        if failed:
            name = self.names[failed[0]]
            raise torch.linalg.LinAlgError(f"The solver did not converge on layer {name!r}. No precision was changed.")
        overwrite(rows + columns, new_rows + new_columns)

    def attach(self, optimizer: Optimizer, *, update_every: int = 100) -> Attachment:
        """Make each `optimizer.step()` add the penalty's gradient first, and every `update_every`-th one `update()`.

        The loss must then leave `penalty()` out. The result's `remove()` detaches the prior.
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
        """Copies of Ω_r and Ω_c for a layer, its weight or its name. The longer side's is a `linalg.LowRank`."""
        index = next((i for i, weight in enumerate(self._weights) if weight.is_that_of(layer)), None)
        if index is None:
            raise ValueError(f"That layer is not under the prior, which covers {self.names}.")
        _, rows, columns = self._read([index])
        row, column = (from_parts([part.clone() for part in parts(matrix)]) for matrix in rows + columns)
        return row, column

    def covariances(self, layer: Layer | str) -> tuple[Tensor, Tensor]:
        """The dense row covariance (p × p) and column covariance (d × d) of a layer, in float64."""
        rows, columns = self.precisions(layer)
        return dense(inverse(rows)), dense(inverse(columns))

    def plot(self, layer: Layer | str, *, max_size: int = 512) -> "Figure":
        """A matplotlib figure of the correlations between the first `max_size` rows, and columns, of a layer."""
        return plot_correlations(*self.precisions(layer), max_size)

    def _read(self, indices: Sequence[int]) -> tuple[list[Tensor], list[Precision], list[Precision]]:
        means, rows, columns = [self._weights[index].mean for index in indices], [], []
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
        total = kron_penalty(means if dtype is None else [mean.to(dtype) for mean in means], rows, columns)
        for index, row, column in zip(indices, rows, columns, strict=True):
            if (var := self._weights[index].var) is not None:
                total = total + (diagonal(row) @ var.flatten(1).double() @ diagonal(column)).to(total.dtype)
        return self.strength * total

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
