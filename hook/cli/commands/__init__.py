"""A module for each command of `gpuhook`, named after it, with a click command `command`."""
