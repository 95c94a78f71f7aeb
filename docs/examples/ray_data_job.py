"""A batch job on Ray Data, with its checkpointing.

command = "python ray_data_job.py {input} {output} {state} {url}"
"""

import json
import os
import sys
import urllib.request
from pathlib import Path

os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # On any system, this keeps Ray on loopback.

import ray
from ray.data.checkpoint import CheckpointConfig

source, output, state, url = sys.argv[1:]


def answer(row):
    headers = {"Content-Type": "application/json"}
    call = urllib.request.Request(f"{url}/chat/completions", row["body"].encode(), headers)
    with urllib.request.urlopen(call) as response:
        return {"id": row["id"], "answer": json.load(response)["choices"][0]["message"]["content"]}


ray.init(address="local", include_dashboard=False, num_cpus=4, object_store_memory=2**28)
# Checkpoints filter what is read from files, so the requests have to be in some.
shards = Path(state, "requests")
shards.mkdir(exist_ok=True)
requests = map(json.loads, Path(source).read_bytes().splitlines())
rows = [
    json.dumps({"id": each["custom_id"], "body": json.dumps(each["body"])}) for each in requests
]
starts = range(0, len(rows), 10)
for start in starts:
    (shards / f"{start}.json").write_text("\n".join(rows[start : start + 10]))

context = ray.data.DataContext.get_current()
context.checkpoint_config = CheckpointConfig(
    id_column="id",
    checkpoint_path=f"{state}/checkpoints",
    # By default a finished job forgets everything, and one more start writes it all again.
    delete_checkpoint_on_success=False,
)
ray.data.read_json(str(shards), override_num_blocks=len(starts)).map(answer).write_parquet(output)
