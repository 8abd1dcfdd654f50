"""The compiled code. It takes raw addresses, so only `store.reader` and `store.shard` call it."""
