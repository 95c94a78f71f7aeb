"""Engines and GPUs for one pytest session, behind a plain blocking API."""
