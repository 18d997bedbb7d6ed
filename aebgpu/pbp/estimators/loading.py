"""An estimator from a model file."""

from typing import Any

import torch

from aebgpu.ops import devices
from aebgpu.pbp import storage
from aebgpu.pbp.estimators.base import PBPEstimator
from aebgpu.pbp.modes import ordinary_tensors


@ordinary_tensors()
def load(path: storage.FilePath, device: str | torch.device = "auto") -> Any:
    """Read what `model.save` wrote, or a checkpoint, of this or any earlier version. Nothing in it is executed.

    Parameters
    ----------
    path : path
    device : str or torch.device, default="auto"
        The estimator's `device`. With "auto" the weights go to a GPU when a call is quicker there.

    Returns
    -------
    PBPRegressor or PBPClassifier

    Raises
    ------
    ValueError
        If the file is truncated, damaged, foreign or of a later version.

    Examples
    --------
    >>> import tempfile
    >>> from aebgpu import PBPRegressor, load
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     PBPRegressor(n_epochs=2).fit([[0], [1], [2]], [0, 2, 4]).save(f"{folder}/model.safetensors")
    ...     load(f"{folder}/model.safetensors")
    PBPRegressor(n_epochs=2)
    """
    model, description, _ = storage.read(path)
    if device != "auto":
        model = model.to(devices.resolve_device(device, work=model.prediction_work(1)))
    try:
        return PBPEstimator._restored(model, description, device)
    except (KeyError, TypeError, ValueError) as error:
        raise storage.damaged(path, error) from None
