"""Whole requests in one call."""
