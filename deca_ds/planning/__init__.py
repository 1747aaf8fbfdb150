"""What a run will need, worked out from the model's config and the data. No weight is loaded."""
