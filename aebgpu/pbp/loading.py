"""An estimator from a model file."""

import torch

from aebgpu.ops import backend
from aebgpu.pbp import storage
from aebgpu.pbp.classifier import PBPClassifier
from aebgpu.pbp.modes import ordinary_tensors
from aebgpu.pbp.regressor import PBPRegressor


@ordinary_tensors()
def load(path: storage.FilePath, device: str | torch.device = "auto") -> PBPRegressor | PBPClassifier:
    """Read what `model.save` wrote, or a checkpoint, onto any device. Nothing in the file is executed."""
    posterior, description, _ = storage.read(path)
    posterior = posterior.to(backend.resolve_device(device))
    model = PBPRegressor(device=device) if posterior.shape.noises else PBPClassifier(device=device)
    try:
        model._restore(posterior, description)
    except (KeyError, TypeError, ValueError) as error:
        raise storage.damaged(path, error) from None
    return model
