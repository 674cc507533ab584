"""Kubernetes: the API server, eviction, and gpuhook's own place on a node."""
