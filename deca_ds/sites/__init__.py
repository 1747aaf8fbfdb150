"""Clients that share no launcher, network or disk: secure links, and agreement on who is still there."""
