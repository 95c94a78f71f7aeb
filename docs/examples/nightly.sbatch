#!/bin/bash
#SBATCH --gpus=1
#SBATCH --time=08:00:00
#SBATCH --requeue
set -euo pipefail

# After a preemption the gate has already passed, and the batch resumes from its output.
if [ ! -e results.jsonl ]; then
    pytest --gpu-stage=2 --gpu-config=batchgpu.toml
fi
exec batchgpu run --input requests.jsonl --output results.jsonl --config batchgpu.toml --until 05:45
