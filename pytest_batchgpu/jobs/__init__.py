"""Batch jobs: our own, the audit of any job's output, and the harness that crashes them."""
