"""Every setting: its type, where it is read from, and what it means when left out."""
