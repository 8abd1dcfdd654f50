"""How a store's cases are prepared: the roles of fields, and the rules for each."""
