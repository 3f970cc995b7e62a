"""The benchmark of the gate. See `__main__.py`. No test may use its generator or its faults."""
