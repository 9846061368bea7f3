"""Features are drawn together at random, and each reply is compared with its plain run: alone, on
one thread, with a cold cache that has room for it all. `make fuzz` draws more."""

import base64
import io
import random
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

import rbln_cli
from tests import tiny
from tests.fuzz.mutations import FIRST_SEED, ROUNDS
from tests.oracle import answer
from tests.server.conftest import serving

pytestmark = pytest.mark.slow

# Between them: images of any shape, recurrent layers, experts, windows, shared caches and LongRoPE.
FAMILIES = ["qwen3_5_moe", "gemma4_moe", "qwen3_vl", "gpt_oss", "gemma4", "phi3", "gemma3"]
FORMATS = [{"bits": 16}, {"weights": "int8", "kv_caches": "fp8"}, {"weights": "int4"}, None]
TARGETS = r".*(language_model|^model)\.layers.*\.(q_proj|o_proj|qkv_proj|in_proj_qkv|out_proj)"
SCHEMA = {"type": "object", "properties": {"n": {"enum": [1, 2, 3]}}, "required": ["n"]}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in "ab"]
# It goes before a family's own template, and teaches calls and thinking in Qwen's way.
TOOL_TEMPLATE = """{% if tools %}<tool_call>{"arguments"} </think>\
{% for tool in tools %}{{ tool.function.name }}{% endfor %}{% endif %}"""
NO_THINKING = "{% if tools and enable_thinking is false %}<think></think>{% endif %}"
SEEDS = range(FIRST_SEED, FIRST_SEED + max(2, ROUNDS // 10))


def draw_model(seed, checkpoint, recipe, folder):
    """Its plain artifact and a crowded one. Seeds go through every pair of family and format."""
    draw, family = random.Random(seed), FAMILIES[seed % len(FAMILIES)]
    source = shutil.copytree(checkpoint(family), folder / "model")
    template = source / "chat_template.jinja"
    template.write_text(TOOL_TEMPLATE + template.read_text() + NO_THINKING)
    adapters = {
        f"{family}-{n}": tiny.save_adapter(source, folder / str(n), n, target_modules=TARGETS)
        for n in range(2)
    }
    keys = {"quantization": FORMATS[seed % len(FORMATS)], "adapters": adapters, "max_seq_len": 320}
    keys["output"] = folder / "crowded"  # so that the second compile keeps the first's weights
    plain = shutil.copytree(rbln_cli.compile(recipe(source, **keys)).path, folder / "plain")
    block = draw.choice((3, 8, 16))
    keys |= {"batch_size": draw.randint(3, 6), "prefill_chunk_size": draw.choice((7, 16, 50))}
    keys |= {"kvcache_block_size": block, "kvcache_num_blocks": 320 // block + 2}
    keys["state_snapshots"] = draw.choice((0, 2, None))
    return rbln_cli.load(plain, threads=1), rbln_cli.compile(recipe(source, **keys)).path


def data_url(image):
    image.save(buffer := io.BytesIO(), "PNG")
    return f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def draw_request(draw, manifest):
    parts = [{"type": "text", "text": "The tide is high. " * draw.randint(1, 12)}]
    if manifest.vision and draw.random() < 0.5:
        image = tiny.image(draw.randrange(3), draw.choice((20, 45)), 30)
        parts.insert(
            draw.randrange(2), {"type": "image_url", "image_url": {"url": data_url(image)}}
        )
    request = {"messages": [{"role": "user", "content": parts}], "seed": draw.randrange(99)}
    request |= {"temperature": draw.choice((0, 1)), "max_new_tokens": draw.randint(1, 90)}
    held = [
        {},
        {"json_schema": SCHEMA},
        {"tools": TOOLS, "tool_choice": "required"},
        {"tools": TOOLS},
    ]
    request |= draw.choice(held)
    for setting in (
        {"adapter": draw.choice([*manifest.adapters])},
        {"speculate": True},
        {"top_k": 4},
        {"presence_penalty": 0.7, "frequency_penalty": 0.3},
        {"logit_bias": {"40": 5}},
        {"stop": ["e "]},
    ):
        request |= setting if draw.random() < 0.4 else {}
    if "json_schema" in request:  # which refuses a stop
        request.pop("stop", None)
    return request


def whole(completion):
    calls = [(call.function.name, call.function.arguments) for call in completion.tool_calls or ()]
    return *answer(completion), completion.reasoning_content, calls


def plain_run(model, request):
    reply = model.prepare(model.parse(request | {"speculate": False}))
    reply.use_caches = False
    list(model.pieces(reply))
    return whole(reply.completion())


@pytest.mark.parametrize("seed", SEEDS)
def test_a_crowded_batch_equals_plain_runs(seed, checkpoint, recipe, tmp_path):
    plain, path = draw_model(seed, checkpoint, recipe, tmp_path)
    draw, crowded = random.Random(seed), rbln_cli.load(path, threads=3)
    requests = [draw_request(draw, plain.manifest) for _ in range(32)]
    sure_call = {"tools": TOOLS, "tool_choice": "a", "think": False, "max_new_tokens": 150}
    requests.insert(9, sure_call | {"prompt": "Hi", "temperature": 0})
    for request in requests[::2]:
        request["logprobs"] = 3
    expected = [plain_run(plain, request) for request in requests]
    assert list(map(whole, crowded.generate_batch(requests))) == expected
    assert crowded.runner.scheduler.num_preemptions > 0
    assert any(calls for *_, calls in expected)


def test_two_served_models_under_load_equal_plain_runs(checkpoint, recipe, tmp_path):
    seeds = {"x": FIRST_SEED + 14, "y": FIRST_SEED + 1}
    models = {name: draw_model(s, checkpoint, recipe, tmp_path / name) for name, s in seeds.items()}
    draw = random.Random(FIRST_SEED)
    jobs = [(name, draw_request(draw, models[name][0].manifest)) for name in "xy" * 24]

    def served(job):
        name, fields = job[0], dict(job[1])
        fields["max_tokens"] = fields.pop("max_new_tokens")
        if schema := fields.pop("json_schema", None):
            format = {"name": "n", "schema": schema}
            fields["response_format"] = {"type": "json_schema", "json_schema": format}
        name = fields.pop("adapter", name)
        messages = fields.pop("messages")
        (choice,) = server.chat(model=name, messages=messages, extra_body=fields).choices
        calls = [(c.function.name, c.function.arguments) for c in choice.message.tool_calls or ()]
        thought = getattr(choice.message, "reasoning_content", None)
        return choice.message.content or "", choice.finish_reason, thought, calls

    paths = [path for _, path in models.values()]
    with serving(*paths, "--model-name", "x", "--model-name", "y") as server:
        with ThreadPoolExecutor(10) as pool:
            found = list(pool.map(served, jobs))
        server.wait_for(queue_length=0)
    expected = (plain_run(models[name][0], request) for name, request in jobs)
    assert found == [(text, reason, idea, calls) for text, _, reason, *_, idea, calls in expected]
    assert any(calls for *_, calls in found)
