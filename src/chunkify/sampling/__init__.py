"""Choose the windows to read, by arithmetic on shapes and indexes."""
