"""Reads ``[output, gold]`` from each line of its input, and prints ``[answer, correct]``."""

import json
import logging
import sys

if __name__ == "__main__":
    from math_verify import parse, verify

    logging.disable()  # A timeout would print the model's whole text.
    for line in sys.stdin.buffer:
        output, gold = json.loads(line)
        found = parse(output)
        correct = None if gold is None else bool(verify(parse(gold), found))
        texts = [each for each in found if isinstance(each, str) and each.strip()]
        answer = texts[0] if texts else None
        if answer is None and correct:
            answer = "?"  # A right answer must not count as unreadable.
        print(json.dumps([answer, correct]), flush=True)
