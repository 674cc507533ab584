"""What a container asks for. Nothing here looks at the host.

`environment`, `cdi` and `flags` each read one way of asking. `builder` applies the settings.
"""
