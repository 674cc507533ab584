"""Reading and writing a root filesystem that cannot be trusted."""
