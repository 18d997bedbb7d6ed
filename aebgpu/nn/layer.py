"""The base of the layers that have weights."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from aebgpu.nn.gaussian import Gaussian, require_alike, split
from aebgpu.nn.tape import Taped
from aebgpu.ops.layers.products import autocast_dtype

PRIOR_VAR = 1.2
"""The published prior variance of a weight, before it is divided by the number of inputs."""


class MomentLayer(Taped):
    """A layer whose weights are independent Gaussians. It is mixed into the `torch.nn` layer that it replaces.

    `weight` and `bias` are the means. The variances are stored as the parameters `weight_log_var` and
    `bias_log_var`, so no optimizer can make them negative. With n inputs to a unit, the bias counted, means start
    at N(0, 1/n²) and variances at `init_var`, by default 1.2/n.
    """

    weight: Tensor
    bias: Tensor | None
    bias_log_var: Tensor | None
    channel_dim: int
    """The input's dimension of features or channels, counted from the end."""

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
        if self.bias is None or self.bias_log_var is None:
            return [(self.weight, self.weight_log_var)]
        return [(self.weight, self.weight_log_var), (self.bias, self.bias_log_var)]

    @torch.no_grad()
    def set_variances(self, weight_var: Tensor | float, bias_var: Tensor | float | None = None) -> None:
        """Overwrite the variances with numbers or with tensors of their shapes."""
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

    def reset_parameters(self) -> None:
        if not hasattr(self, "weight_log_var"):  # torch's constructor calls this before the variances exist
            return
        for mean, log_var in self.posteriors():
            torch.nn.init.normal_(mean, std=1 / self._fan_in)
            torch.nn.init.constant_(log_var, math.log(self.init_var or self.prior_var))

    def forward(self, x: Tensor | Gaussian) -> Gaussian:
        mean, var = self._checked(x)
        if not self.is_taped():
            return self.propagate(mean, var)
        out = self.affine(mean, var)  # ADF needs the derivatives before the activation, so the two run apart
        return self.activate(Gaussian(*self.tap((out.mean, out.var), (mean, var, out.var))))

    def transform(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """What the ordinary layer would compute with these weights."""
        raise NotImplementedError

    def affine(self, mean: Tensor, var: Tensor | None) -> Gaussian:
        """The moments of `transform`."""
        raise NotImplementedError

    def activate(self, x: Gaussian) -> Gaussian:
        return x

    def propagate(self, mean: Tensor, var: Tensor | None) -> Gaussian:
        """`affine` and then `activate`, which a layer may fuse."""
        return self.activate(self.affine(mean, var))

    def _checked(self, x: Tensor | Gaussian) -> tuple[Tensor, Tensor | None]:
        mean, var = split(x)
        weight = self.weight
        if mean.dtype in (torch.float16, torch.bfloat16) and autocast_dtype(mean) is not None:
            mean, var = mean.to(weight.dtype), None if var is None else var.to(weight.dtype)
        require_alike("the input", mean, "the layer's weight", weight)
        channels = weight.shape[1] * getattr(self, "groups", 1)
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
