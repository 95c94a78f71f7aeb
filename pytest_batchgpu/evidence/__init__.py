"""What a run observed, and the folder that keeps it. docs/run-folder.md gives the format."""
