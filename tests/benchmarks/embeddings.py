"""How far rounding and batching move real embeddings and scores, and whether swaps are caught."""

import json

import torch
import transformers

from pytest_batchgpu.checks.judge import Judge
from pytest_batchgpu.checks.measures.definition import Terms
from pytest_batchgpu.checks.measures.distance import DISTANCE
from pytest_batchgpu.evidence.answers import TextPair
from pytest_batchgpu.routes.exchange import Reply, Request
from pytest_batchgpu.routes.reader import read
from pytest_batchgpu.routes.table import EMBEDDINGS, SCORE
from tests.benchmarks.common import show
from tests.evidence import last_stage
from tests.support import DATA, read_jsonl

QUESTIONS = [row["question"] for row in read_jsonl(DATA / "gsm8k" / "test.jsonl")[:500]]
TEMPLATED = [f"Where is order {1000 + n}?" for n in range(500)]
JUDGE = Judge.of(last_stage(through=3))
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"


@torch.inference_mode()
def answers(name, texts, dtype, batch_size):
    kind = (
        transformers.AutoModelForSequenceClassification
        if name == RERANKER
        else transformers.AutoModel
    )
    model = kind.from_pretrained(name, dtype=dtype)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    for start in range(0, len(texts), batch_size):
        batch = texts[start : start + batch_size]
        sides = [["How much does it cost?"] * len(batch), batch] if name == RERANKER else [batch]
        tokens = tokenizer(*sides, padding=True, return_tensors="pt")
        if name == RERANKER:
            rows = [{"score": each} for each in model(**tokens).logits[:, 0].tolist()]
        else:
            summed = (model(**tokens).last_hidden_state * tokens.attention_mask[..., None]).sum(1)
            rows = [{"embedding": v} for v in torch.nn.functional.normalize(summed).tolist()]
        route = SCORE if name == RERANKER else EMBEDDINGS
        for row in rows:
            reply = Reply(200, json.dumps({"data": [row]}).encode())
            yield read(Request(route.path, {}), reply).comparable[0].text


def judge(texts, before, after):
    rows = enumerate(zip(texts, before, after, strict=True))
    pairs = [TextPair(str(n), *each) for n, each in rows]
    return JUDGE(DISTANCE.judge(pairs, Terms(when="")))


table = [["model", "texts", "healthy", "median distance", "2% swapped"]]
for name in ("sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2", RERANKER):
    for label, texts in {"questions": QUESTIONS, "one template": TEMPLATED}.items():
        quiet = list(answers(name, texts, torch.float32, 10))
        loaded = list(answers(name, texts, torch.bfloat16, 100))
        swapped = [loaded[n - 1] if n % 50 == 25 else each for n, each in enumerate(loaded)]
        healthy = judge(texts, quiet, loaded)
        median = healthy.message.partition("answer moved by ")[2].partition(" ")[0]
        table.append([name, label, healthy.verdict, median, judge(texts, quiet, swapped).verdict])
show(*table)
