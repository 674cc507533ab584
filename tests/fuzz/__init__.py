"""What must hold for any input to each parser. atheris and the property tests both drive these."""
