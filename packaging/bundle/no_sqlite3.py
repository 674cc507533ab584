"""The bundle's `sqlite3`. pyroute2 imports it for a database that gpuhook never opens.

The real one can bring ICU with it, which would double the bundle.
"""
