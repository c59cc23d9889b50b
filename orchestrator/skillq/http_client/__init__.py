"""The client side of the HTTP API."""
