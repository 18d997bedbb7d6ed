"""Find the weight matrices of a model."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import cast

from torch import Tensor, nn

from aebgpu.nn import MomentLayer

Layer = nn.Module | Tensor
Layers = Layer | Iterable[Layer] | Mapping[str, Layer]

_WITH_A_MATRIX = (
    *(nn.Linear, MomentLayer),
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
)


@dataclass(frozen=True, eq=False)
class Weight:
    """A reference to a weight. It goes through the layer, which may replace its tensor or compute it on demand."""

    name: str
    owner: Layer

    @property
    def mean(self) -> Tensor:
        return self.owner if isinstance(self.owner, Tensor) else cast(Tensor, self.owner.weight)

    @property
    def var(self) -> Tensor | None:
        """The posterior variances, if the weight has any."""
        return self.owner.weight_var if isinstance(self.owner, MomentLayer) else None

    def sources(self) -> Iterable[Tensor]:
        """The tensors that an optimizer may hold for this weight, among others."""
        return [self.owner] if isinstance(self.owner, Tensor) else self.owner.parameters()

    def is_that_of(self, layer: Layer | str) -> bool:
        if isinstance(layer, str):
            return layer == self.name
        return layer is self.owner or getattr(layer, "weight", layer) is self.mean


def find_weights(layers: Layers) -> list[Weight]:
    """Each weight once, however many layers share it."""
    entries: Iterable[tuple[object, Layer]]
    if isinstance(layers, Layer):
        entries = [("", layers)]
    else:
        entries = layers.items() if isinstance(layers, Mapping) else enumerate(layers)
    by_tensor: dict[Tensor, Weight] = {}
    for name, layer in entries:
        for weight in _checked_weights(str(name), layer):
            by_tensor.setdefault(weight.mean, weight)
    if not by_tensor:
        raise ValueError("The prior needs at least one layer or weight, but the list is empty.")
    return list(by_tensor.values())


def _checked_weights(name: str, layer: Layer) -> list[Weight]:
    label = f"{type(layer).__name__} {name}".strip()
    if not isinstance(layer, Layer):
        raise TypeError(f"The prior takes modules and tensors, not {label}.")
    weights = list(_weights(name, layer))
    if not weights:
        raise ValueError(f"{label} has no weight matrix. Pass Linear or Conv layers, or tensors of two axes or more.")
    for weight in weights:
        if nn.parameter.is_lazy(weight.mean):
            raise ValueError(f"Layer {weight.name!r} is lazy and has no weight yet. Run the model once first.")
        if weight.mean.ndim < 2 or weight.mean.numel() == 0 or not weight.mean.is_floating_point():
            found = f"{weight.mean.dtype} of shape {tuple(weight.mean.shape)}"
            raise ValueError(f"{label} has no weight matrix: it holds {found}, not real numbers on two axes or more.")
    return weights


def _weights(name: str, layer: Layer) -> Iterator[Weight]:
    if isinstance(layer, Tensor) or isinstance(getattr(layer, "weight", None), Tensor):
        yield Weight(name or type(layer).__name__, layer)
    else:
        for path, module in layer.named_modules(prefix=name):
            if isinstance(module, _WITH_A_MATRIX):
                yield Weight(path, module)
