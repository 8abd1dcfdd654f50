"""From slabs to a committed revision: layout, units, shards, commit."""
