"""One file per operation: its plain-torch definition, its autograd rule and its choice of backend."""
