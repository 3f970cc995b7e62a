"""The model registry: it stores, lists, stages, rolls back and prunes versions."""
