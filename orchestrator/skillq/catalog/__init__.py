"""The stored form of published skills, and the read-only operations on the catalog."""
