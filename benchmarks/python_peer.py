"""Times transformers or OpenVINO GenAI once, and prints JSON. It runs in that peer's environment.

python python_peer.py transformers|openvino MODEL THREADS DTYPE DEPTH BATCH PROMPT NEW
python python_peer.py image MODEL THREADS DTYPE FILE
"""

import json
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

Generate = Callable[[Any, int], list[float]]  # from ids and a count, to the time of each token


def transformers_model(path: str, threads: int, dtype: str) -> Generate:
    import torch
    from transformers import AutoModelForCausalLM

    torch.set_num_threads(threads)
    model: Any = AutoModelForCausalLM.from_pretrained(path, dtype=getattr(torch, dtype))

    @torch.inference_mode()
    def generate(ids: Any, count: int) -> list[float]:
        tokens, cache, times = torch.tensor(ids), None, []
        for _ in range(count):
            found = model(tokens, past_key_values=cache, logits_to_keep=1)
            tokens, cache = found.logits.argmax(-1), found.past_key_values
            times.append(time.perf_counter())
        return times

    return generate


def openvino_model(path: str, threads: int, batched: bool) -> Generate:
    import openvino
    import openvino_genai

    schedule = openvino_genai.SchedulerConfig()
    schedule.enable_prefix_caching, schedule.max_num_batched_tokens = False, 8192
    properties = {"INFERENCE_NUM_THREADS": threads}
    if batched:
        pipeline = openvino_genai.ContinuousBatchingPipeline(path, schedule, "CPU", properties)
    else:
        pipeline = openvino_genai.LLMPipeline(path, "CPU", scheduler_config=schedule, **properties)

    def generate(ids: Any, count: int) -> list[float]:
        config = openvino_genai.GenerationConfig(max_new_tokens=count, ignore_eos=True)
        rows = [openvino.Tensor(row[None].copy()) for row in ids]
        started = time.perf_counter()
        found = (
            pipeline.generate(rows, [config] * len(rows))[-1]
            if batched
            else pipeline.generate(rows[0], config)
        )
        return [started + found.perf_metrics.get_ttft().mean / 1000, time.perf_counter()]

    return generate


def rates(generate: Generate, depth: int, batch: int, prompt: int, new: int) -> list[float]:
    def timed(length: int, count: int) -> tuple[float, float]:
        ids = np.random.default_rng().integers(10, 40_000, (batch, length))
        started = time.perf_counter()
        times = generate(ids, count)
        return times[0] - started, times[-1] - times[0]

    timed(64, 3)
    context, decoding = timed(max(depth, 1) if prompt == 512 else prompt, new)
    prefill = timed(depth + prompt, 1)[0] - (context if depth else 0)
    return [batch * prompt / prefill, batch * (new - 1) / decoding]


def image_seconds(path: str, threads: int, dtype: str, file: str) -> float:
    import torch
    import transformers

    torch.set_num_threads(threads)
    model: Any = transformers.AutoModelForImageTextToText.from_pretrained(
        path, dtype=getattr(torch, dtype)
    )
    processor = transformers.AutoProcessor.from_pretrained(path, backend="pil")
    parts = [{"type": "image", "path": file}, {"type": "text", "text": "Describe this image."}]
    with torch.inference_mode():
        model(input_ids=torch.tensor([[5, 6]]))
        started = time.perf_counter()
        inputs = processor.apply_chat_template(
            [{"role": "user", "content": parts}],
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
        )
        model(**inputs.to(model.dtype), logits_to_keep=1)
    return time.perf_counter() - started


if __name__ == "__main__":
    kind, model_path, thread_count, precision, *rest = sys.argv[1:]
    if kind == "image":
        print(json.dumps([image_seconds(model_path, int(thread_count), precision, rest[0])]))
    else:
        work = [int(word) for word in rest]
        if kind == "openvino":
            generator = openvino_model(model_path, int(thread_count), batched=work[1] > 1)
        else:
            generator = transformers_model(model_path, int(thread_count), precision)
        print(json.dumps(rates(generator, *work)))
