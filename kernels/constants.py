"""Numbers that the kernels of every language and their definitions share."""

MAX_ERROR = 40.0
"""A row counts as at most this many predictive standard deviations from the mean. Less would discard rare events."""
MAX_LOG_NOISE = 12.0
"""Input-dependent noise stays within a factor exp(MAX_LOG_NOISE) of its base variance."""
MILLS = (0.249999719, 0.250014672, 0.234404512, 0.19995055, 0.185526628, 0.0160757906, 0.216034237, -0.0986933791)
"""Φ(−t) / φ(t) = Σ MILLS[k] u^(k + 1) with u = 1 / (1 + t/4): a minimax fit, within 1.2e-6 relative for all t ≥ 0."""
LOG_NOISE_PULL = 0.03
"""The precision of a prior, once a row, that the log noise is zero. Without it a row fitted exactly drives it to −∞."""
MAX_INPUT = 1e6
"""Scaled values are clipped here, so that their squares fit in float32 many times over."""
MAX_RAW_VALUE = 1e150
"""A raw value's square must fit in float64."""
BLOCK = 64
"""A Kronecker factor keeps the correlations within runs of so many inputs or units, so its cost is linear in them."""
RIDGE = 0.05
"""The least eigenvalue of a Kronecker factor, which keeps collinear inputs from making it singular."""
MOMENTUM = 0.6
"""The share of each minibatch step's move that the next one repeats."""
