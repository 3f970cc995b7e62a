"""Optimizers for the embedding table and the dense layers."""
