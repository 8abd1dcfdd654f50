"""The compiled part of augmenting: one call reads, warps and adjusts a whole batch."""
