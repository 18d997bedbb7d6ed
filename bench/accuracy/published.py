"""Other people's figures on the nine UCI sets, in the order of `aebgpu.datasets.UCI`."""

from aebgpu.datasets import UCI

SLIDES = "Hernández-Lobato's slides (Workshop on Gaussian Process Approximations, 2015)"


def _by_set(*figures: object) -> dict:
    return dict(zip(UCI, figures, strict=True))


# From the slides' tables "Average Test RMSE", "Comparison with Sparse GPs" and "Results with Deep Neural Networks".
SLIDES_RMSE = _by_set("3.010", "5.552", "1.729", "0.096", "0.006", "4.116", "4.731", "0.635", "0.922")
SLIDES_LOG_LIKELIHOOD = _by_set("-2.577", "-3.144", "-1.998", "0.919", "3.728", "-2.835", "-2.973", "-0.969", "-1.465")
SLIDES_RMSE_BY_DEPTH = {
    1: _by_set("3.01", "5.67", "1.80", "0.10", "0.01", "4.12", "4.69", "0.63", "1.01"),
    2: _by_set("2.80", "5.24", "0.90", "0.07", "0.00", "4.03", "4.24", "0.64", "0.85"),
    3: _by_set("2.94", "5.73", "1.24", "0.07", "0.01", "4.06", "4.10", "0.64", "0.89"),
    4: _by_set("3.09", "5.96", "1.18", "0.07", "0.00", "4.08", "3.98", "0.64", "1.71"),
}

C_PROGRAM = (
    "the authors' C program (HIPS/Probabilistic-Backpropagation), run on the same splits on one core of an AMD EPYC "
    "with AVX-512"
)
# Mean and standard error.
C_RMSE = _by_set(
    *[(3.00, 0.18), (5.66, 0.11), (1.814, 0.051), (0.0984, 0.0008), (0.00565, 0.00004)],
    *[(4.126, 0.034), (4.685, 0.007), (0.636, 0.008), (1.044, 0.057)],
)
C_LOG_LIKELIHOOD = _by_set(
    *[(-2.569, 0.087), (-3.161, 0.022), (-2.045, 0.021), (0.897, 0.008), (3.739, 0.005)],
    *[(-2.837, 0.008), (-2.963, 0.001), (-0.969, 0.014), (-1.647, 0.019)],
)
C_SECONDS = _by_set(0.16, 0.23, 0.16, 2.2, 3.0, 2.1, 22.0, 0.34, 0.09)

BEST = (
    "the best published log-likelihood that we found for one hidden layer or for trees; the deep-ensemble and NGBoost "
    "figures are from a secondary table, not from their own papers"
)
BEST_LOG_LIKELIHOOD = _by_set(
    (-2.40, "tuned MC dropout"),
    (-2.93, "tuned MC dropout"),
    (-0.60, "NGBoost"),
    (1.20, "deep ensembles"),
    (6.29, "deterministic VI"),
    (-2.79, "deep ensembles, NGBoost"),
    (-2.81, "NGBoost"),
    (-0.90, "deterministic VI"),
    (-0.20, "NGBoost"),
)
