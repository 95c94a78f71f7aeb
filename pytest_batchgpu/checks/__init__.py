"""Pure functions from a stage's saved evidence to a verdict. docs/gates.md gives the rules."""

from pytest_batchgpu.checks.accuracy import accuracy, accuracy_drop
from pytest_batchgpu.checks.baseline import baseline
from pytest_batchgpu.checks.batch import batch_size
from pytest_batchgpu.checks.completeness import errors, records
from pytest_batchgpu.checks.latency import latency
from pytest_batchgpu.checks.rehearsal import long_inputs, remainder
from pytest_batchgpu.checks.replicas import replicas
from pytest_batchgpu.checks.resources import resources
from pytest_batchgpu.checks.resume import resume
from pytest_batchgpu.checks.reuse import reuse
from pytest_batchgpu.checks.truncation import truncation
from pytest_batchgpu.checks.window import window

__all__ = [
    "accuracy",
    "accuracy_drop",
    "baseline",
    "batch_size",
    "errors",
    "latency",
    "long_inputs",
    "records",
    "remainder",
    "replicas",
    "resources",
    "resume",
    "reuse",
    "truncation",
    "window",
]
