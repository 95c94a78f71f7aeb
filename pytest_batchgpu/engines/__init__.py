"""Four routes to a model, behind one protocol."""
