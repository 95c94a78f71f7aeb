"""Numbers that follow from a run's evidence. The verdicts on them are in ``checks``."""
