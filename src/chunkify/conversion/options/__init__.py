"""The options of `convert`: declared once, and parsed into a `Request`."""
