"""The HTTP contract, shared by the server and the client."""
