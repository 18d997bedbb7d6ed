"""How a model is fitted, and how a stream updates it."""
