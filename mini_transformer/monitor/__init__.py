"""What a loss curve and the FFNs show about the health of a run. Nothing here changes a weight."""
