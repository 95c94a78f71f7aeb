"""A full batch and a part-filled one, ending with the records whose answers were longest."""

import math
import random

from pytest_batchgpu.stages.context import StepContext
from pytest_batchgpu.stages.recorder import Task


def run(context: StepContext) -> None:
    main = context.stage.main
    length = {o.id: (o.output_length, o.prompt_chars) for o in main.outcomes}
    records = sorted(context.main_records, key=lambda record: length[record.id])
    extra = math.ceil(main.batch_size / 3)
    longest = records[-extra:]
    others = records[:-extra]
    typical = random.Random(0).sample(others, min(main.batch_size, len(others)))
    context.record(list(map(Task, typical + longest)), main.batch_size)
