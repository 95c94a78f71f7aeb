"""Reads files as people save them, and writes ours so that a crash leaves them whole."""
