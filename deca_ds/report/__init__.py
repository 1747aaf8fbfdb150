"""One self-contained HTML page about the folders that runs have written."""
