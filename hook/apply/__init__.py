"""Carrying a plan out. Nothing here decides what a container gets."""
