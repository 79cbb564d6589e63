"""What a loss curve and the FFNs show about the health of a run."""
