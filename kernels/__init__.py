"""Tensors in, tensors out: no validation, no policy, and no import from the rest of the package."""
