"""The functions that the table of steps names. Each chooses records and sends them."""
