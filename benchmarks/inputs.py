"""What every contestant of the core suite is given."""

import base64
import random
import re

MESSAGE_BYTES = 2048
STEPS_PER_RUN = 5  # of the concurrent runs
STEPS_BESIDE_DOCUMENT = 20
ITEMS_AT_ONCE = 16


def text(length, seed=0):
    """Random text that needs no escapes in JSON, and that no store gains much by compressing."""
    # In pieces, as the encoder takes many times its input's memory.
    source = random.Random(seed)
    return "".join(base64.b85encode(source.randbytes(820)).decode() for _ in range(0, length, 1024))[:length]


def messages(count):
    # Not "role" and "content": LangGraph's DeltaChannel would turn those into objects, at a cost.
    return [{"speaker": "assistant", "text": text(MESSAGE_BYTES, seed)} for seed in range(count)]


def conversation():
    """Prompts and replies by turns, cut from real prose that does not repeat."""
    from pydoc_data.topics import topics

    blocks = (block for topic in topics.values() for block in topic.split("\n\n"))
    running = (each for each in blocks if len(each) > 150 and not re.search(r"\A {4}|>>>|\|", each))
    prose, chance, texts = " ".join(dict.fromkeys(" ".join(each.split()) for each in running)), random.Random(1), []
    while len(prose) > 10_000:
        for typical in 120, 1100:
            length = min(round(typical * chance.lognormvariate(0, 0.7)), 5000)
            texts.append(prose[:length])
            prose = prose[length:]
    return texts


def document(megabytes):
    return text(megabytes * 10**6)


def naps(steps):
    """For each of two chains, how many seconds each step sleeps: one is slow when the other is quick."""
    return {"left": [0.1, 0.01] * (steps // 2), "right": [0.01, 0.1] * (steps // 2)}


def tenant_and_priority(number):
    return f"tenant {number % 20}", 1 + number % 3
