"""What gpuhook's pods do on their node. They copy the bundle out, and go on as that copy."""
