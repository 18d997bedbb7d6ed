"""Finding targets, such as −9999, that stand for a missing value and would spoil the fit of all the others."""

import re
import warnings

import numpy as np

_MOST_VALUES = 5  # on each side; more are a tail
_MOST_SLIPS = 5  # rows
_FEWEST_OTHERS = 8  # distinct values, without which the far ones are rare events
_FAR = 8  # times the range of the others
_ABSURD = 100
_HEAVY_TAIL = 12  # the others' range over that of their middle half
_NINES = re.compile(r"9{3,}(\.9*0?)?")


def find_placeholders(y: np.ndarray, is_declared: bool, known: tuple[float, float] | None = None) -> np.ndarray:
    """Whether each value of one target is a placeholder. A stream gives the range that it has `known` so far.

    Only a few values that lie far from all the others are suspects, and zero never is. One of nines is a placeholder.
    Others are real if the rest has a heavy tail, and are slips if few rows have them. Otherwise it is not clear.
    If the target's kind `is_declared`, only an absurd value is a slip.
    """
    far = _far_values(np.unique(y), known)
    nines = list(filter(_is_nines, far))
    is_placeholder = np.isin(y, nines)
    if len(nines) < len(far) and not known:
        is_far = np.isin(y, far)
        least, lower, upper, most = np.quantile(y[~is_far], [0, 0.25, 0.75, 1])
        if most - least < _HEAVY_TAIL * (upper - lower):
            is_rare = is_far.sum() - is_placeholder.sum() <= _MOST_SLIPS
            if not (is_rare or is_declared):
                raise ValueError(
                    f"y is {_listed(far)} in {is_far.sum():,} rows, far from all its other values ({least:g} to "
                    f"{most:g}). If that stands for a missing value, drop those rows. If it is real, say what kind of "
                    "number y is, as with target='real'."
                )
            is_absurd = np.abs(y - least) > _ABSURD * (most - least)
            is_placeholder |= is_rare & (is_far & is_absurd if is_declared else is_far)
    if is_placeholder.any():
        warnings.warn(
            f"Left out {is_placeholder.sum():,} of {len(y):,} rows, the first being row {is_placeholder.argmax()}, "
            f"whose target {_listed(np.unique(y[is_placeholder]))} is a placeholder, far from all the others.",
            stacklevel=2,
        )
    return is_placeholder


def _far_values(distinct: np.ndarray, known: tuple[float, float] | None) -> np.ndarray:
    """Those beyond a wide gap, when the few values at each end are set against the rest."""
    if known:
        low, high = known
    elif (trimmed := min((len(distinct) - _FEWEST_OTHERS) // 2, _MOST_VALUES)) > 0:
        low, high = distinct[[trimmed, -1 - trimmed]]
    elif len(others := [value for value in distinct if not _is_nines(value)]) > 1:
        low, high = others[0], others[-1]
    else:
        return distinct[:0]
    while True:
        reach = _FAR * (high - low)
        is_near = (distinct >= low - reach) & (distinct <= high + reach)
        ends = distinct[is_near].min(initial=low), distinct[is_near].max(initial=high)
        if ends == (low, high):
            return distinct[~is_near & (distinct != 0)]
        low, high = ends


def _is_nines(value: float) -> bool:
    return bool(_NINES.fullmatch(f"{abs(value):.10g}"))


def _listed(values: np.ndarray) -> str:
    return " or ".join(f"{value:g}" for value in values)
