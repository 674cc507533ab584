"""The commands for people and scripts. None of this is imported when a container starts."""
