"""From a recipe to a store: discovery, checks, tasks and their execution."""
