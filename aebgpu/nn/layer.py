"""The base of the layers that have weights."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from aebgpu.nn.gaussian import Gaussian, require_alike, split
from aebgpu.nn.tape import Taped
from aebgpu.ops.layers import tape
from aebgpu.ops.layers.products import autocast_dtype

PRIOR_VAR = 1.2
"""The published prior variance of a weight, before it is divided by the number of inputs."""
_HELD_SHARE = 1e-9  # of the weights' mean square. At 1e-5, ResNet-18 changes its class for one image in fifty.


class MomentLayer(Taped):
    """The base of the layers whose weights are independent Gaussians. It is mixed into their `torch.nn` namesakes.

    Parameters
    ----------
    *args, **kwargs
        Those of the `torch.nn` layer.
    init_var : float, optional
        The variance at which every weight starts, and towards which `optim.ADF.forget` moves it. By default
        `prior_var`.

    Attributes
    ----------
    weight, bias : Parameter
        The means. With n inputs to a unit, the bias counted, they start at N(0, 1/n²).
    weight_var, bias_var : Tensor
        The variances, of the same shapes, and differentiable.
    weight_log_var, bias_log_var : Parameter
        Their logarithms, which are what is stored, so that no optimizer can make a variance negative.
    prior_var : float
        1.2 / n.

    Examples
    --------
    >>> from aebgpu import nn
    >>> layer = nn.Linear(3, 2)
    >>> isinstance(layer, nn.MomentLayer)
    True
    >>> layer.set_variances(0.5, 0.25)
    >>> layer.bias_var.tolist()
    [0.25, 0.25]
    """

    weight: Tensor
    bias: Tensor | None
    bias_log_var: Tensor | None
    channel_dim: int
    """The input's dimension of features or channels, counted from the end."""
    groups: int = 1
    _held_var: float | None = None

    def __init__(self, *args: Any, init_var: float | None = None, **kwargs: Any) -> None:
        if init_var is not None and not 0 < init_var < math.inf:
            raise ValueError(f"init_var must be positive and finite, not {init_var}")
        super().__init__(*args, **kwargs)
        self.init_var = init_var
        self.weight_log_var = Parameter(torch.empty_like(self.weight))
        self.register_parameter("bias_log_var", None if self.bias is None else Parameter(torch.empty_like(self.bias)))
        self.reset_parameters()

    @property
    def weight_var(self) -> Tensor:
        return self.weight_log_var.exp()

    @property
    def bias_var(self) -> Tensor | None:
        return None if self.bias_log_var is None else self.bias_log_var.exp()

    @property
    def prior_var(self) -> float:
        return PRIOR_VAR / self._fan_in

    @property
    def _fan_in(self) -> int:
        return math.prod(self.weight.shape[1:]) + 1

    def posteriors(self) -> list[tuple[Tensor, Tensor]]:
        """The mean and the log variance of the weight and, if there is one, of the bias."""
        weight = self.weight, self.weight_log_var
        bias = self.bias, self.bias_log_var
        return [weight] if bias[0] is None else [weight, bias]  # type: ignore[list-item]

    @torch.no_grad()
    def set_variances(self, weight_var: Tensor | float, bias_var: Tensor | float | None = None) -> None:
        """Overwrite the variances, all of them or none.

        Parameters
        ----------
        weight_var, bias_var : float or Tensor
            Positive numbers, or tensors shaped like the means. Without `bias_var`, the bias keeps its variances.
        """
        updates: list[tuple[Tensor, Tensor]] = [(self.weight_log_var, torch.as_tensor(weight_var, dtype=torch.float64))]
        if bias_var is not None:
            if self.bias_log_var is None:
                raise ValueError("bias_var was given, but the layer has no bias")
            updates.append((self.bias_log_var, torch.as_tensor(bias_var, dtype=torch.float64)))
        for log_var, var in updates:
            if var.ndim and var.shape != log_var.shape:
                raise ValueError(f"the variances have shape {tuple(var.shape)}, but the means {tuple(log_var.shape)}")
            if not ((var > 0) & var.isfinite()).all():
                raise ValueError("variances must be positive and finite")
        for log_var, var in updates:
            log_var.copy_(var.log())

    def start_variances(self, held: bool = False) -> None:
        """Set every variance to `init_var`, or, if `held`, to next to nothing until `release_variances`."""
        scale = min(self.weight.detach().float().square().mean().item(), self.prior_var) if held else 0
        self._held_var = _HELD_SHARE * (scale if scale > 1e-12 else 1e-12) if held else None
        for _, log_var in self.posteriors():
            torch.nn.init.constant_(log_var, math.log(self._held_var or self.init_var or self.prior_var))

    def release_variances(self) -> None:
        """Start variances that are still held. Any that were since set, loaded or trained stay as they are."""
        if self._held_var is not None:
            held = self.weight_log_var.new_tensor(math.log(self._held_var))
            if all(log_var.detach().allclose(held) for _, log_var in self.posteriors()):
                self.start_variances()

    def reset_parameters(self) -> None:
        if not hasattr(self, "weight_log_var"):  # torch's constructor calls this before the variances exist
            return
        for mean, _ in self.posteriors():
            torch.nn.init.normal_(mean, std=1 / self._fan_in)
        self.start_variances()

    def forward(self, x: Tensor | Gaussian) -> Gaussian:
        mean, var = self._checked(x)
        return self._tapped(self.affine(mean, var), mean, var)

    def transform(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """What the ordinary layer would compute with these weights."""
        raise NotImplementedError

    def affine(self, mean: Tensor, var: Tensor | None) -> Gaussian:
        """The moments of `transform`."""
        raise NotImplementedError

    def _tapped(self, out: Gaussian, x: Tensor, var: Tensor | None) -> Gaussian:
        key = self.tape_key()
        return Gaussian(*tape.tap(key, out.mean, out.var, x, var)) if key else out

    def _checked(self, x: Tensor | Gaussian) -> tuple[Tensor, Tensor | None]:
        mean, var = split(x)
        weight = self.weight
        if mean.dtype in (torch.float16, torch.bfloat16) and autocast_dtype(mean) is not None:
            mean, var = mean.to(weight.dtype), None if var is None else var.to(weight.dtype)
        require_alike("the input", mean, "the layer's weight", weight)
        channels = weight.shape[1] * self.groups
        if mean.ndim < -self.channel_dim or mean.shape[self.channel_dim] != channels:
            raise ValueError(
                f"the input has shape {tuple(mean.shape)}, but a weight of shape {tuple(weight.shape)} "
                f"needs {channels} on dimension {self.channel_dim}"
            )
        return mean, var

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        """An ordinary layer's state has no variances: take its weights as the means, and keep ours."""
        log_vars = {prefix + name: value for name, value in self.named_parameters() if name.endswith("log_var")}
        if prefix + "weight" in state_dict and not log_vars.keys() & state_dict.keys():
            state_dict = state_dict | log_vars
        super()._load_from_state_dict(state_dict, prefix, *args)
