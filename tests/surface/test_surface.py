"""A program that was written against an earlier release must keep working."""

import json
from pathlib import Path

import pytest

from tests.surface.facts import KINDS

RELEASES = [json.loads(path.read_text()) for path in Path(__file__).parent.glob("*.json")]
SLOW = pytest.param("JSON fields", marks=pytest.mark.slow)  # it runs every command


@pytest.mark.parametrize("kind", [SLOW if kind == "JSON fields" else kind for kind in KINDS])
def test_all_that_was_released_is_still_there(kind, artifact, here):
    released = {fact for release in RELEASES for fact in release.get(kind, ())}
    assert released and sorted(released - set(KINDS[kind](artifact))) == []
