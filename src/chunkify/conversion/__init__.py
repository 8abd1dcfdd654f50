"""From a request to a store. `plan.py` and `run.py` call the stages in order."""
