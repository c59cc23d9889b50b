"""The public Python clients. `Client` and `AsyncClient` offer the same methods, over Redis or over HTTP."""
