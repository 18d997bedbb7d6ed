"""When a view has had enough epochs. Only its held-out losses have a say."""

import numpy as np
from torch import Tensor

_PATIENCE = 10  # epochs, or half of those so far
_PROGRESS = 0.002  # in nats, or as a share of a smaller loss
_LENIENCE = 0.02
_HOPELESS = 0.25


def is_checked(epoch: int, epochs: int) -> bool:
    """Whether the held-out loss is taken after this epoch, counting from 0."""
    return epoch % 2 == 1 or epoch in (0, epochs - 1) or epochs <= 16


def is_worth_keeping(loss: Tensor, lowest: Tensor) -> Tensor:
    """A later epoch may be a little worse, since the members' average overfits less than each of them."""
    return loss <= lowest + _LENIENCE * lowest.abs().clamp(0.3, 1)


def should_stop(losses: np.ndarray) -> np.ndarray:
    """(views, fits), from the losses (views, epochs so far, fits), which are infinite where they were not taken.

    A view stops once it has peaked, or once it is so far behind another that it would not catch up at its pace.
    """
    done = losses.shape[1]
    window = max(_PATIENCE, done // 3)
    if done <= window:
        return np.zeros_like(losses[:, 0], bool)
    best = losses.min(1)
    with np.errstate(invalid="ignore"):
        progress = losses[:, : done - window].min(1) - best
        has_peaked = ~(progress > _PROGRESS * np.clip(np.abs(best), 0.3, 1))
        has_lost = best - progress > best.min(0) + _HOPELESS
    return has_peaked | has_lost
