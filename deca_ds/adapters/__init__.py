"""Low-rank adapters, through which the layers outside the active block learn."""
