"""The built-in gates. Copy one to write your own: docs/gates.md shows how."""
