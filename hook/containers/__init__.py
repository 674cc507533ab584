"""Containers that are already running: finding them, and keeping their GPUs."""
