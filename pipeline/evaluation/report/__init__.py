"""Self-contained HTML reports of a model version and of an evaluation."""
