"""The `train` command's run: its settings, its launch, the loop and its results."""
