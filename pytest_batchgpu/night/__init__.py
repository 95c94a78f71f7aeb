"""``batchgpu run``: a batch job that can be stopped at any moment and resumed."""
