"""The store: what users hold (`store`, `case`, `splits`), over its format, storage and kernel."""
