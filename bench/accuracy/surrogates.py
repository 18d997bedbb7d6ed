"""The two BoTorch models that the benchmarks of decisions compare, each fitted when made."""

from collections.abc import Callable

from botorch.fit import fit_gpytorch_mll
from botorch.models import SingleTaskGP
from botorch.models.model import Model
from botorch.models.transforms import Normalize
from gpytorch.mlls import ExactMarginalLogLikelihood
from torch import Tensor

from aebgpu.botorch import PBPModel

Surrogate = Callable[[Tensor, Tensor], Model]
PBP = "PBP"
GP = "Gaussian process"
RANDOM = "Random"


def gaussian_process(X: Tensor, Y: Tensor) -> Model:
    model = SingleTaskGP(X, Y, input_transform=Normalize(X.shape[1]))
    fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
    return model


SURROGATES: dict[str, Surrogate] = {PBP: PBPModel, GP: gaussian_process}
