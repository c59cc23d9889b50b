"""Rank skills for a natural-language request."""
