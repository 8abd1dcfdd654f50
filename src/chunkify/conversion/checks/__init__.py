"""Functions from the planned cases to diagnostics. None changes a case."""
