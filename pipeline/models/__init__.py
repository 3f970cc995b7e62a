"""The DeepFM network, its output heads and its loss."""
