"""The store: its format, layout, writer, statistics, storage and read path."""
