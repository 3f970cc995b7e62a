"""Measurements of speed, size and accuracy. Run each as `python -m benchmarks.NAME`."""
