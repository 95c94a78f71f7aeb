"""Whether a batch fits its window, simulated from a stage's evidence. Like a check, it is pure."""
