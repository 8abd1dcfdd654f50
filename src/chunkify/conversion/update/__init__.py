"""Compare the planned cases with those that a store already has."""
