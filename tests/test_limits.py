"""Input past a limit is refused with little memory and little time, as the kernel counts them."""

import json
import resource
import zlib

import pytest

pytestmark = pytest.mark.slow
CPU_SECONDS, MEMORY_BYTES = 10, 1 << 30


def capped():
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))


def png_that_claims(side):
    def chunk(content):
        return (len(content) - 4).to_bytes(4) + content + zlib.crc32(content).to_bytes(4)

    header = b"IHDR" + side.to_bytes(4) * 2 + bytes([8, 2, 0, 0, 0])
    return b"\x89PNG\r\n\x1a\n" + chunk(header) + chunk(b"IDAT" + zlib.compress(bytes(1000)))


def laughs(level):
    return f"    l{level}: &l{level} [{', '.join([f'*l{level - 1}'] * 9)}]\n"


RECIPES = {
    "256,000 characters": None,
    "limit of 32": "model: " + "[" * 100_000,
    "YAML aliases": "model: a\nrbln_config:\n    l0: &l0 x\n" + "".join(map(laughs, range(1, 20))),
    "100,000 values or 32 levels": "model: a\nrbln_config: &a {b: *a}",
}


@pytest.mark.parametrize("cause", RECIPES)
def test_a_recipe(cause, rbln, here):
    (here / "a.yaml").write_text(RECIPES[cause] or "")
    path = "a.yaml" if RECIPES[cause] else "/dev/zero"
    assert cause in rbln("compile", path, status=2, preexec_fn=capped).stderr


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--image", "13100.png"], "170,000,000 pixels"),
        (["--image", "900000.png"], "170,000,000 pixels"),
        (["--image", "huge"], "1 GB"),
        (["--image", "13000.png"] * 129, "limit of 128"),
        (["--json-schema", "huge"], "1,000,000 characters"),
        ([], "4,000,000 characters"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_request(flags, cause, artifact, rbln, here):
    for side in (13_000, 13_100, 900_000):
        (here / f"{side}.png").write_bytes(png_that_claims(side))
    with (here / "huge").open("wb") as sparse:
        sparse.truncate(8 << 30)
    options = {"status": 2, "preexec_fn": capped, "input": b"word " * 900_000}
    assert cause in rbln("run", artifact("gemma3"), "--threads", 1, *flags, **options).stderr


def test_a_batch_goes_on_after_each_line_that_is_past_one(artifact, rbln, here):
    parts = [{"type": "image", "path": "13000.png"}] * 129
    (here / "13000.png").write_bytes(png_that_claims(13_000))
    lines = ["[" * 1_000_000, json.dumps({"messages": [{"role": "user", "content": parts}]})]
    with (here / "in.jsonl").open("w") as file:
        file.write('{"prompt": "')
        file.seek(200_000_000)
        file.write("\n".join(["", *lines, '{"prompt": "Hi", "max_new_tokens": 1}']))
    flags = ("run", artifact("gemma3"), "--threads", 1, "--input", "in.jsonl")
    *bad, good = map(json.loads, rbln(*flags, status=1, preexec_fn=capped).stdout.splitlines())
    for record, cause in zip(bad, ("64,000,000", "not valid JSON", "limit of 128"), strict=True):
        assert cause in record["error"]
    assert good["id"] == 4 and good["token_ids"]
