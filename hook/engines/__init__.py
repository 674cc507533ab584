"""Setting container engines up to use gpuhook, and undoing it.

Each engine's module turns its present configuration into edits. `transaction` makes them.
"""
