"""The method itself: update rule, blocks, schedule and graphs. No communication happens here."""
