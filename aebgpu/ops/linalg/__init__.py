"""The operations of the matrix-normal prior."""
