"""The scikit-learn estimators, and what they hand out."""
