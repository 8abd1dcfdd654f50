"""What is on disk: the schema, the index, shards, chunks and the metadata for other tools."""
