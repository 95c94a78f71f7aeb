"""Shows a judged run: as JSON, on a terminal, in Markdown and in HTML."""
