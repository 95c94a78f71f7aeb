"""The built-in gates. Copy one to write your own: docs/api.md shows how."""
