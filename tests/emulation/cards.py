"""The generations of cards that the kernels must fit."""

from typing import NamedTuple

import pytest


class Card(NamedTuple):
    """With the names of `torch.cuda.get_device_properties`."""

    name: str
    major: int
    minor: int
    multi_processor_count: int
    shared_memory_per_block_optin: int
    total_memory: int

    @property
    def architecture(self):
        return 10 * self.major + self.minor


T4 = Card("T4", 7, 5, 40, 64 * 1024, 16 * 2**30)
A100 = Card("A100", 8, 0, 108, 163 * 1024, 40 * 2**30)
RTX_3090 = Card("RTX 3090", 8, 6, 82, 99 * 1024, 24 * 2**30)
H100 = Card("H100", 9, 0, 132, 227 * 1024, 80 * 2**30)
RTX_5090 = Card("RTX 5090", 12, 0, 170, 99 * 1024, 32 * 2**30)
CARDS = T4, A100, RTX_3090, H100, RTX_5090
EACH_CARD = pytest.mark.parametrize(
    "card", [pytest.param(card, id=card.name, marks=[] if card is H100 else pytest.mark.exhaustive) for card in CARDS]
)
