"""From a file to a typed DataFrame, and nothing more. pandas does the parsing."""
