"""Decodes the routes whose answers are numbers: embeddings, scores and rankings."""

import base64
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np

from pytest_batchgpu.routes.answer import Answer, Numbers
from pytest_batchgpu.routes.exchange import Body
from pytest_batchgpu.routes.payload import Payload, items_in
from pytest_batchgpu.routes.sketch import Floats

_QUERIES = ("text_1", "queries", "data_1")
_DOCUMENTS = ("text_2", "documents", "items", "data_2")
_MISLABELLED = "the indices of the {} repeat or have gaps, so their texts are not known"


def trace_of(vector: Sequence[Any]) -> str:
    """Return a text that stays the same when a job saves the vector in single precision."""
    return np.asarray(vector[:8], np.float32).tobytes().hex()


def decode_embeddings(request: Body, reply: Payload) -> Answer:
    if (items := _in_order(items_in(reply.data))) is None:
        return Answer(fault=_MISLABELLED.format("embeddings"))
    rows = [each.get("embedding") for each in items]
    if fault := _wrong_count(len(rows), _count(request.get("input")), "embeddings"):
        return Answer(fault=fault)
    vectors = _numbers([vector for row in rows for vector in _vectors_in(row, request)])
    if vectors is None or vectors.ndim != 2:
        return Answer(fault="an embedding is not a list of finite numbers")
    if not vectors.any(axis=1).all():
        return Answer(fault="an embedding is all zeros")
    if (asked := request.get("dimensions")) not in (None, vectors.shape[1]):
        return Answer(fault=f"an embedding has {vectors.shape[1]} dimensions, and not {asked}")
    traces = [trace_of(list(vectors[0, :8])), *(row for row in rows[:1] if isinstance(row, str))]
    return Answer(numbers=Numbers("embedding", vectors), traces=traces)


def decode_scores(request: Body, reply: Payload) -> Answer:
    counts = [_count(request[name]) for name in (*_QUERIES, *_DOCUMENTS) if name in request]
    if len(reply.scores):
        return _label_scores(msgspec.json.decode(reply.scores, type=list[Any]), request)
    if (items := _in_order(items_in(reply.data))) is None:
        return Answer(fault=_MISLABELLED.format("scores"))
    return _scores([each.get("score") for each in items], max(filter(None, counts), default=None))


def decode_ranking(request: Body, reply: Payload) -> Answer:
    documents = _count(request.get("documents"))
    results = items_in(reply.results)
    ranking = [each["index"] for each in results if isinstance(each.get("index"), int)]
    known = {index for index in ranking if index >= 0 and (not documents or index < documents)}
    if len(known) < len(results):
        return Answer(fault="the ranking repeats a document, or has one that was not sent")
    scores = [each.get("relevance_score", each.get("score")) for each in results]
    best = request.get("top_n")
    if documents and isinstance(best, int) and 0 < best < documents:
        # A near tie can change which documents make the cut, and hardly changes the best scores.
        return _scores(scores, best, ranking)
    by_document = dict(zip(ranking, scores, strict=True))
    return _scores([by_document[index] for index in sorted(ranking)], documents)


def _label_scores(rows: list[Any], request: Body) -> Answer:
    """SGLang gives each item a score for each label. Several are compared as a vector."""
    if fault := _wrong_count(len(rows), _count(request.get("items")), "scores"):
        return Answer(fault=fault)
    if (values := _numbers(rows)) is None or not values.any():
        return Answer(fault="the scores are not finite numbers, or are all zero")
    values = values.reshape(len(rows), -1)
    return Answer(numbers=Numbers("scores" if values.shape[1] == 1 else "embedding", values))


def _scores(scores: list[Any], wanted: int | None, ranking: list[int] | None = None) -> Answer:
    if fault := _wrong_count(len(scores), wanted, "scores"):
        return Answer(fault=fault)
    if (values := _numbers(scores)) is None or values.ndim != 1:
        return Answer(fault="a score is not a finite number")
    if not values.any():
        return Answer(fault="every score is zero")
    return Answer(numbers=Numbers("scores", values[:, None], ranking))


def _wrong_count(found: int, wanted: int | None, what: str) -> str | None:
    if not found:
        return f"the response holds no {what}"
    return None if wanted in (None, found) else f"the response holds {found} of {wanted} {what}"


def _count(inputs: object) -> int | None:
    """Count the texts in a request's field. A list of token ids or of messages is one text."""
    if isinstance(inputs, list) and inputs:
        is_one = isinstance(inputs[0], int) or (isinstance(inputs[0], dict) and "role" in inputs[0])
        return 1 if is_one else len(inputs)
    return 1 if inputs else None


def _in_order(items: list[Body]) -> list[Body] | None:
    """Sort the items by their indices, if they have any. Return None unless those are 0 to N-1."""
    indices = [each.get("index") for each in items]
    if indices and indices[0] is None and isinstance(indices[-1], int):
        indices[0] = 0  # Servers built on Protocol Buffers leave a zero out.
    if all(index is None for index in indices):
        return items
    by_index = {n: item for n, item in zip(indices, items, strict=True) if isinstance(n, int)}
    if by_index.keys() != set(range(len(items))):
        return None
    return [by_index[index] for index in range(len(items))]


def _vectors_in(embedding: object, request: Body) -> list[Any]:
    """Return one vector, or one for each token if the model embeds them separately."""
    if isinstance(embedding, str):
        try:
            return [_unpacked(base64.b64decode(embedding, validate=True), request)]
        except ValueError:
            return [None]
    match embedding:
        case [list(), *_]:
            return list(embedding)
    return [embedding]


def _unpacked(packed: bytes, request: Body) -> Any:
    order = ">" if request.get("endianness") == "big" else "<"
    codes = np.frombuffer(packed, np.uint8).astype(np.uint16)
    match request.get("embed_dtype"):
        case "float16":
            return np.frombuffer(packed, f"{order}f2")
        case "bfloat16":
            return (np.frombuffer(packed, f"{order}u2").astype(np.uint32) << 16).view(np.float32)
        case "fp8_e5m2":
            return (codes << 8).view(np.float16)
        case "fp8_e4m3":
            values = ((codes & 0x80) << 8 | (codes & 0x7F) << 7).view(np.float16) * 256
            return np.where(codes & 0x7F == 0x7F, np.nan, values)
    return np.frombuffer(packed, f"{order}f4")


def _numbers(values: list[Any]) -> Floats | None:
    try:
        found = np.array(values)
    except ValueError:  # The rows differ in length.
        return None
    usable = found.dtype.kind in "if" and found.size and np.isfinite(found).all()
    return found.astype(float) if usable else None
