"""From encoded rows to the moments of the outputs: views of PBP networks, and a linear head."""
