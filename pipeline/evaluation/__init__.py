"""Metrics, model comparison, slicing, feature drift, feature importance and the HTML reports."""
