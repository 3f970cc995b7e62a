"""Detect label leakage: features that contain the label of their own row.

The tests look for that self-inclusion and not for strength, so a strong legitimate feature passes.
"""
