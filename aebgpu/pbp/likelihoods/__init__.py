"""What the networks' outputs say about the targets. Each likelihood has a file."""
