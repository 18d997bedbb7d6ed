"""From the caller's rows to the networks' inputs: columns become features, and scaling encodes those."""
