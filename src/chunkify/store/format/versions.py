"""What each format can hold. `chunkify --help` imports this, so it imports nothing heavy."""

LATEST_FORMAT = 2
FORMAT_1_SETTINGS = {
    *("patch", "codec", "chunks", "shards", "slow_storage", "channels", "channel_axis", "array"),
    *("alpha", "classes", "overlap", "crop", "align", "like", "spacing", "orient", "crs", "resize"),
    "derived",
}
"""A store records any other setting only if it is given, and then has a later format."""
