"""How soon DECA reaches the held-out loss of each tuned peer."""
