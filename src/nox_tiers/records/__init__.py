"""Values that the other layers pass around: data only."""
