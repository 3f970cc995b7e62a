"""Multi-worker training."""
