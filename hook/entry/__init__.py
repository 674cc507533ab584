"""What a runtime or an engine runs when a container starts: the hooks and the shim."""
