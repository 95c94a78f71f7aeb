"""Scripts that run in the engine's own Python, which may not have this package.

They import only the standard library, the engine with its dependencies, and each other.
"""
