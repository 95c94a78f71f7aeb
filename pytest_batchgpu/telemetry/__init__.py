"""Samples the GPUs, the engine's processes and its temporary storage."""
