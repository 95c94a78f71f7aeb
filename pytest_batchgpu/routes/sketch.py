"""A *sketch* is the text of an answer of numbers, such as ``embedding(2x384) [[...]]``.

It has a row for each vector or score. A long vector is summed into fewer numbers, each of its own
with a fixed random sign, which roughly keeps the distance between two vectors. Several scores
are followed by the best documents, as in ``best: 3 0 7``.
"""

import hashlib
import re
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
_WIDEST = 128
_NARROWEST = 8
_MOST_ROWS = 256
_BEST = " best: "
_HEAD = re.compile(r"(embedding|scores)\(\d+x\d+\) (?=\[\[)")


class Sketch(NamedTuple):
    kind: str
    head: str
    """Its kind, and the shape of the whole answer."""
    rows: Floats
    ranking: list[int]
    """The best few documents, the best first. Older runs did not save them."""


def sketch_of(kind: str, rows: Floats, ranking: list[int] | None = None) -> str:
    """``ranking`` gives each score's document, if the scores are not in the documents' order."""
    count, size = rows.shape
    best = ""
    if kind == "scores" and (ranking or count > 1):
        places = np.argsort(-rows[:, 0], kind="stable")[:3]
        best = _BEST + " ".join(str(ranking[place] if ranking else place) for place in places)
    rows = rows[:_MOST_ROWS]
    width = max(_NARROWEST, _WIDEST >> (count - 1).bit_length())
    if size > 1:
        bits = np.frombuffer(hashlib.shake_128().digest(size // 8 + 1), np.uint8)
        rows = folded(np.where(np.unpackbits(bits, count=size), rows, -rows), width)
    texts = (",".join(f"{value:.4g}" for value in row) for row in rows.tolist())
    return f"{kind}({count}x{size}) [[{'],['.join(texts)}]]{best}"


def sketch_in(text: str) -> Sketch | None:
    """Read a sketch. Of one that a probe has shortened, the whole rows are read."""
    if not (head := _HEAD.match(text)):
        return None
    whole_rows = text[head.end() :].rpartition("]")[0].removesuffix("]")
    try:
        rows = np.array(msgspec.json.decode(f"{whole_rows}]]", type=list[list[float]]))
    except ValueError:
        return None
    ranking = [int(word) for word in text.partition(_BEST)[2].split() if word.isdecimal()]
    return Sketch(head[1], head[0], rows, ranking) if rows.size else None


def folded(rows: Floats, width: int) -> Floats:
    """Sum each row into ``width`` numbers. Folding to 128 and then to 8 is folding to 8."""
    padded = np.pad(rows, ((0, 0), (0, -rows.shape[1] % width)))
    return np.asarray(padded.reshape(len(rows), -1, width).sum(axis=1))
