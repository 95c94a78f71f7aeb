"""What a run will do: its stages, the table of steps, and the conditions on both."""
