"""This machine: supervised child processes, the lock on its GPUs, and samples of their use."""
