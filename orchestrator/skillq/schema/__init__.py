"""Compile and inspect JSON Schemas, and convert values to the types that they declare."""
