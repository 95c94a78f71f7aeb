"""The subcommands of ``batchgpu``. Each has ``main(arguments)``, which returns the exit status."""
