"""Stands in for an offline engine's worker, on the real channel. Usage: worker.py MODE"""

import itertools
import os
import subprocess
import sys
import time
from pathlib import Path

from pytest_batchgpu.engines.workers.channel import Channel, text_reply

MODE = sys.argv[1]
GAUGES = {"running": 1, "waiting": 0}
channel, tokens = Channel(), itertools.count(1)
if MODE == "stalls":
    daemon = subprocess.Popen(["sleep", "600"], start_new_session=True)
    Path("pids").write_text(f"{os.getpid()} {daemon.pid}")

while request := channel.receive():
    if request["op"] != "generate":
        channel.answer(request, **{"device": "cpu"} if request["op"] == "load" else {"done": True})
        continue
    while MODE == "stalls":
        time.sleep(0.05)
        try:
            channel.send(gauges=GAUGES, tokens=7)
        except OSError:
            time.sleep(600)  # As a worker that is stuck in a kernel, it does not end by itself.
    for _ in range(40 if MODE == "slow" and request["body"]["max_tokens"] > 8 else 0):
        time.sleep(0.05)
        channel.send(gauges=GAUGES, tokens=next(tokens))
    channel.answer(request, reply=text_reply(request["body"], [], [("#### 1", "stop", [])]))
