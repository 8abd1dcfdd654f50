"""Cases back into ordinary files."""
