"""Which rank of a client holds which slice of a block."""
