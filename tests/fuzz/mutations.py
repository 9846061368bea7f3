"""Seeded damage to JSON trees and to text. `make fuzz` sets more rounds."""

import copy
import os
import random
import traceback
from pathlib import Path

ROUNDS = int(os.environ.get("RBLN_FUZZ_ROUNDS", 40))
FIRST_SEED = int(os.environ.get("RBLN_FUZZ_SEED", 0))
ODD = [None, True, "", "é\0", "../x", [], [0], {}, -1, 0, 1, 0.5, 1e300, 1 << 24, 1 << 31, 1 << 70]
SPLICES = [
    *"{}[]:,-#&*!|>%@`'\"\\\n\t\0 ~?",
    "\u00a0",
    "\ufeff",
    "<<: ",
    "&a ",
    "*a",
    "!!set ",
    "---\n",
]


def each_seed(attempt):
    failures = {}
    for seed in range(FIRST_SEED, FIRST_SEED + ROUNDS):
        Path("seed").write_text(str(seed))  # in the test's folder, since a crash leaves no report
        try:
            attempt(random.Random(seed))
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            ours = [frame for frame in frames if "rbln_cli" in frame.filename] or frames
            place = f"{ours[-1].filename}:{ours[-1].lineno}"
            failures.setdefault(place, f"{place}: RBLN_FUZZ_SEED={seed} gives {error!r:.200}")
    assert not failures, "\n".join(failures.values())


def places(node):
    for key in list(node) if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from places(node[key])


def mutated(tree, rng):
    """Most changes are small, or borrow from a like place, so that they get past the checks."""
    tree = copy.deepcopy(tree)
    for _ in range(rng.choice((1, 1, 2, 3))):
        if not (everywhere := list(places(tree))):
            break
        parent, key = rng.choice(everywhere)
        value, roll = parent[key], rng.random()
        if roll < 0.1:
            del parent[key]
        elif roll < 0.25:
            parent[key] = copy.deepcopy(rng.choice(ODD))
        elif roll < 0.7 and type(value) is int:
            step = rng.choice((1, 2, 4, 16, 64))
            parent[key] = rng.choice((value + step, value - step, value * 2, value // 2))
        else:
            alike = [p[k] for p, k in everywhere if type(p[k]) is type(value)]
            same = [p[k] for p, k in everywhere if k == key]
            parent[key] = copy.deepcopy(rng.choice(rng.choice((alike, same))))
    return tree


def garbled(text, rng):
    for _ in range(rng.randint(1, 4)):
        at, other = rng.randrange(len(text) + 1), rng.randrange(len(text) + 1)
        put = rng.choice((rng.choice(SPLICES), text[other : other + 30], ""))
        text = text[:at] + put + text[at + rng.choice((0, 0, 1, 8)) :]
    return text
