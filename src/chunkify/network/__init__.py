"""Requests to object stores and web servers, with timeouts and retries."""
