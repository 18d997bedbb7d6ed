"""The operations of the moment layers."""
