"""Compiles the shipped Gemma 3 4B recipe over random weights, and shows it the demo's picture."""

import json

from benchmarks import shapes
from benchmarks.common import CACHE, RBLN, print_table, run
from rbln_cli.units import format_bytes


def main() -> None:
    folder = CACHE / "artifacts/gemma3-4b"
    source = f"model={shapes.gemma3('4b')}"
    built = run(*RBLN, "compile", "gemma3", "--set", source, "-o", folder, "--force")
    ran = run(
        *RBLN, "run", folder, "--image", "cat.jpg", "--max-new-tokens", 16, "--ignore-eos", "--json"
    )
    record = json.loads(ran.stdout)
    assert record["usage"]["image_tokens"] == 256 and len(record["token_ids"]) == 16
    rows = [
        ("Compile", f"{built.seconds:.0f} s"),
        ("Compile's peak memory, mapped files aside", format_bytes(built.peak_unmapped_bytes)),
        ("Vision tower", f"{record['timings']['vision_ms'] / 1000:.1f} s"),
        ("Picture to first token", f"{record['timings']['ttft_ms'] / 1000:.1f} s"),
        ("Decode", f"{record['timings']['decode_tokens_per_s']:.1f} tokens/s"),
        ("Run's peak memory", format_bytes(ran.peak_bytes)),
    ]
    print_table(("Gemma 3 4B shape", ""), rows)


if __name__ == "__main__":
    main()
