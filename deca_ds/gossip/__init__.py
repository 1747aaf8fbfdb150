"""What clients exchange: mixing, the closing average and compression."""
