"""The check of the kernels at load."""

import math

import pytest

import rbln_cli
from rbln_cli.targets.cpu import _native
from rbln_cli.targets.cpu import isa as choice

FASTEST, *SLOWER = _native.supported_isas()
pytestmark = pytest.mark.skipif(not SLOWER, reason="this processor has only the plain kernels")


@pytest.fixture(params=[lambda x: 1.2 * x, lambda x: math.nan], ids=["too large", "NaN"])
def broken(request, monkeypatch):
    """The fastest set gets its int8 products wrong."""
    probe = _native.probe_kernels

    def spoilt(isa):
        found = dict(probe(isa))
        if isa == FASTEST:
            found["int8"] = list(map(request.param, found["int8"]))
        return list(found.items())

    monkeypatch.setattr(_native, "probe_kernels", spoilt)
    monkeypatch.delenv("RBLN_CPU_ISA", raising=False)


def test_each_set_passes_with_room_to_spare(isa):
    expected = dict(_native.probe_kernels("plain"))
    for name, found in _native.probe_kernels(isa):
        size = math.hypot(*expected[name])
        assert size > 0.1 and math.dist(found, expected[name]) < choice.TOLERANCE / 2 * size, name


def test_a_load_falls_back_and_says_so(broken, artifact, notes):
    message = f"the {FASTEST} kernels give wrong int8 results on this CPU; using {SLOWER[0]}"
    with pytest.warns(UserWarning, match=message):
        model = rbln_cli.load(artifact("llama"))
    assert model.runner.describe()["isa"] == SLOWER[0]
    rbln_cli.load(artifact("llama"), progress=notes)
    assert any(message in note for note in notes)


def test_a_set_that_was_asked_for_is_refused_and_not_swapped(broken, artifact, monkeypatch):
    monkeypatch.setenv("RBLN_CPU_ISA", FASTEST)
    with pytest.raises(rbln_cli.RblnError, match=r"wrong int8 results.*unset RBLN_CPU_ISA"):
        rbln_cli.load(artifact("llama"))
