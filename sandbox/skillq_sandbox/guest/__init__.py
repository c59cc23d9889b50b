"""The part that runs inside bubblewrap. It imports only the standard library."""
