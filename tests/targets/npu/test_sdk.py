import pytest

from rbln_cli.targets.npu import sdk


@pytest.mark.parametrize(
    ("version", "missing"),
    [
        ("0.12.0", []),
        ("0.12.0.post1", []),
        ("0.12.0rc2+local", []),
        ("0.12.1", ["optimum-rbln 0.12.0 (not 0.12.1)"]),
        (None, ["optimum-rbln 0.12.0"]),
    ],
)
def test_base_versions_are_compared_as_the_vendor_does(version, missing, monkeypatch):
    versions = {"optimum-rbln": version, "rebel-compiler": "0.12.0.post1"}
    monkeypatch.setattr(sdk, "installed", versions.get)
    monkeypatch.setattr(sdk.util, "find_spec", lambda name: name == "rebel")
    assert sdk.missing() == missing
