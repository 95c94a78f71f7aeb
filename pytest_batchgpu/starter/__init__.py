"""``batchgpu init``: starting settings, from a data file or from a saved run."""
