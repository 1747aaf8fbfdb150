import os

# TRL reports each trainer to the Hub unless told not to.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
