"""The ways in which what an answer says can be worse than its control."""
