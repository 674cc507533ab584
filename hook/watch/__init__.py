"""`gpuhook watch`: a small process that sleeps, and short-lived children that do the work."""
