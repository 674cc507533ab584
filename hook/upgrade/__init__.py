"""Making way for another driver: finding what holds the module, and unloading it."""
