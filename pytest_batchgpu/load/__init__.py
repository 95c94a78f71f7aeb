"""Puts requests through an engine."""
