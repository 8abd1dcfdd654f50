"""How a call of the kernel ended, and what that says about a file."""

OK, NOT_OPEN, CANNOT_OPEN, REPLACED, SHORT, CHECKSUM, MALFORMED = range(7)
CAUSES = {
    REPLACED: "it was truncated or replaced after it was opened",
    SHORT: "it is truncated, or the disk failed to read it",
    CHECKSUM: "a chunk's checksum does not match",
    MALFORMED: "a chunk cannot be decoded",
}
