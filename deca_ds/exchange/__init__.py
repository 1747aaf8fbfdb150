"""What clients exchange: sums over all of them, gossip with neighbours, and the closing average."""
