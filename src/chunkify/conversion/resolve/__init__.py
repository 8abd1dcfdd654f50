"""Turn options, a data set, `--like` and the stored spec into the `StoreSpec` of a run."""
