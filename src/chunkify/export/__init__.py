"""Write stored cases back into ordinary files."""
