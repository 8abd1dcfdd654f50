"""The compiled part of augmenting: one call reads, warps and brightens a whole batch."""
