"""Requests and replies on each API path. ``reader.read`` decides whether a reply is an answer."""
