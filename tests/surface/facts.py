"""Lists what a program can rely on, as one fact a line.

Run `python -m tests.surface.facts` at a release, and never again for that release. Later code may
add facts, and must keep every one that a release had.
"""

import dataclasses
import inspect
import json
import os
import re
import subprocess
import sys
import tempfile
import typing
from pathlib import Path

import msgspec
import typer.main

import rbln_cli
from rbln_cli import tasks
from rbln_cli.cli.common.repl import COMMANDS
from rbln_cli.cli.main import app
from rbln_cli.recipe.load import shipped_recipes
from rbln_cli.server.embeddings import EmbeddingRequest
from rbln_cli.server.requests import ChatRequest, CompletionRequest
from rbln_cli.server.rerank import RerankRequest
from tests import tiny, tool_models
from tests.diffusion import pipelines
from tests.server.conftest import serving

# The methods that the manual names, for each class that has them.
METHODS = {"generate", "stream", "generate_batch", "chat", "forward", "build_prompt", "close"}
METHODS |= {"send", "retry", "set", "clear", "save", "load", "result", "summary", "note", "task"}
METHODS |= {"embed", "classify", "retrieve", "fill_mask", "answer", "summarize", "depth"}
METHODS |= {"run", "run_batch", "encode", "__enter__", "__fspath__", "__next__", "__getitem__"}
METHODS |= {"agenerate", "astream", "__anext__", "send_results", "stream_results", "message"}
METHODS |= {"rerank", "tag", "generate_image", "__aiter__", "aclose"}
# The keys of these objects are names of files, tensors and the like, which a checkpoint chooses.
OPEN_ENDED = {"files", "prefixes", "ops"}
TOOL_CALL = {"tool_choice": "required", "parallel_tool_calls": False, "temperature": 1, "seed": 1}
_NOT_OUR_METRICS = "^process_|^python_|_created|_bucket"  # prometheus_client adds these


def flags():
    for name, command in typer.main.get_command(app).commands.items():
        yield f"rbln {name}"
        for parameter in command.params:
            takes = "nothing" if getattr(parameter, "is_flag", False) else "a value"
            for spelling in (*parameter.opts, *parameter.secondary_opts):
                spelling = spelling if spelling.startswith("-") else "ARGUMENT"
                yield f"rbln {name} {spelling} takes {takes}"
                if parameter.multiple:
                    yield f"rbln {name} {spelling} takes {takes}, again and again"
                if not parameter.required:
                    yield f"rbln {name} {spelling} is optional"
                if parameter.default not in (None, False):
                    yield f"rbln {name} {spelling} defaults to {parameter.default}"
                if parameter.envvar:
                    yield f"rbln {name} {spelling} reads ${parameter.envvar}"
    yield from (f"the chat has {name}" for name in COMMANDS)


def recipe_keys():
    schema = json.loads(command("schema"))

    def walk(section, path):
        if "$ref" in section:
            section = schema["$defs"][section["$ref"].rpartition("/")[2]]
        for member in section.get("anyOf", ()):
            yield from walk(member, path)
        for value in section.get("enum") or [section.get("type")]:
            if path and value not in (None, "null"):
                yield f"{path} takes {value}"
        if section.get("items"):
            yield from walk(section["items"], f"{path}[]")
        for name, key in section.get("properties", {}).items():
            if path.count(".") < 1 or path.startswith("lora_config"):
                yield from walk(key, f"{path}.{name}".removeprefix("."))
        if path == "adapters" and "additionalProperties" in section:
            yield from walk(section["additionalProperties"], "adapters[]")

    return walk(schema, "")


def _arguments(name, function):
    yield f"{name}()"
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.kind is parameter.VAR_KEYWORD:
            yield f"{name} takes keywords"
        elif parameter.kind is not parameter.VAR_POSITIONAL and parameter.name != "self":
            yield f"{name} takes {parameter.name}"
            if parameter.kind is not parameter.KEYWORD_ONLY:
                yield f"{name} takes {parameter.name} at {place}"
            if parameter.default is not parameter.empty:
                yield f"{name} does without {parameter.name}"


def python_names():
    for name in rbln_cli.__all__:
        yield name
        thing = getattr(rbln_cli, name)
        if inspect.isfunction(thing):
            yield from _arguments(name, thing)
        elif inspect.isclass(thing):
            bases = (base.__name__ for base in thing.__mro__[1:])
            yield from (f"{name} is a {base}" for base in bases if base in rbln_cli.__all__)
            for method in METHODS:
                if inspect.isfunction(function := getattr(thing, method, None)):
                    yield from _arguments(f"{name}.{method}", function)
            records = issubclass(thing, msgspec.Struct) or dataclasses.is_dataclass(thing)
            if records or typing.is_typeddict(thing) or hasattr(thing, "_fields"):
                yield from (f"{name}.{field}" for field in thing.__annotations__)


def attributes(artifact):
    """Those that the manual names, and that only an instance has."""
    chat, classifier = (rbln_cli.load(artifact(name)) for name in ("llama", "bert_classifier"))
    for thing, name in (
        (chat.chat(), "messages"),
        (chat.chat(), "settings"),
        (classifier, "labels"),
    ):
        if hasattr(thing, name):
            yield f"{type(thing).__name__}.{name}"


def names():
    yield from (f"the recipe {name}" for name in shipped_recipes())
    found = [*map(tasks.find_task, typing.get_args(tasks.TaskName))]
    for task in (*found, tasks.find_task("classify", has_labels=True)):
        yield from (f"{task.name} takes {field}" for field in task.fields)
        yield from (f"{task.name} has {name} in column {n}" for n, name in enumerate(task.columns))
    for request in (ChatRequest, CompletionRequest, EmbeddingRequest, RerankRequest):
        route = request.__name__.removesuffix("Request").lower()
        yield from (f"the {route} route takes {field}" for field in request.__struct_fields__)


def command(*arguments, input=""):
    call = [sys.executable, "-m", "rbln_cli", *map(str, arguments)]
    done = subprocess.run(call, input=input, capture_output=True, text=True)
    assert done.returncode in (0, 1) and done.stdout, done.stderr
    return done.stdout


def fields(path, value):
    """Where each value stands in a JSON document, and its kind."""
    if isinstance(value, dict):
        for key, inner in value.items():
            yield f"{path}.{key}"
            if key not in OPEN_ENDED and not (key == "top_logprobs" and "completions" in path):
                yield from fields(f"{path}.{key}", inner)
    elif isinstance(value, list):
        for inner in value:
            yield from fields(f"{path}[]", inner)
    elif value is not None:
        kind = "text" if isinstance(value, str) else "true or false" if value is bool(value) else ""
        yield f"{path} is {kind or 'a number'}"


def agent(artifact):
    """A model whose template has tools and thinking."""
    folder = tool_models.save("hermes", Path("agent").resolve())
    return artifact(folder, max_seq_len=4096, prefill_chunk_size=256)


def json_fields(artifact):
    """`artifact` compiles a tiny family, or a folder. Writes in the current directory."""
    tiny.image().save("a.png")
    Path("a.txt").write_text("The cat sat on the mat.")
    Path("tools.json").write_text(json.dumps([tool_models.CLOCK]))
    tools = ("--tools", "tools.json", "--tool-choice", "get_time", "--no-think")
    thinker = agent(artifact)
    opener = json.dumps({rbln_cli.load(thinker).prompts.tokenizer.encode("<think>", False)[0]: 100})
    thought = ("-p", "Hi", "--think", "--logit-bias", opener)  # it opens one, and repeats the tag
    painter = artifact(pipelines.save("sd1", Path("sd1").resolve()))
    chat, seen, brief = artifact("gemma3"), ("--image", "a.png"), ("--max-new-tokens", 2)
    calls = {
        "run": ("run", chat, "-p", "Hi", *seen, *brief, "--logprobs", 1),
        "show-prompt": ("run", chat, "-p", "Hi", "--show-prompt"),
        "inspect": ("inspect", chat),
        "bench": ("bench", chat, "--prompt-tokens", 8, "--new-tokens", 2, "--repeats", 1),
        "verify": ("verify", chat),
        "classify": ("run", artifact("clip"), "--text", "a", *seen),
        "embed": ("run", artifact("bert"), "--text", "a"),
        "retrieve": ("run", artifact("colpali"), "--text", "a", *seen),
        "fill-mask": ("run", artifact("bert_masked"), "--text", "a [MASK]"),
        "answer": ("run", artifact("bert_answering"), "-p", "a", "--context", "b c"),
        "summarize": ("run", artifact("bart"), "-p", "a", *brief),
        "depth": ("run", artifact("depth_anything"), *seen),
        "truncated": ("run", artifact("bert"), "--text", "a " * 2000, "--truncate"),
        "rerank": ("run", artifact("bert_reranker"), "-p", "a", "--text", "b"),
        "classify texts": ("run", artifact("bert_classifier"), "--text", "a"),
        "tag": ("run", artifact("bert_tagger"), "--text", "the cat sat on the mat"),
        "text-to-image": ("run", painter, "-p", "a", "--steps", 1),
        "tool call": ("run", thinker, "-p", "Hi", *tools, "--max-new-tokens", 90),
        "thinking": ("run", thinker, *thought, *brief),
        "pipeline bench": ("bench", painter, "--steps", 1, "--repeats", 1),
        "eval": ("eval", chat, chat, "--text-file", "a.txt"),
    }
    Path("a.yaml").write_text(f"model: {tiny.save('llama', Path('model'))}\ntarget: cpu")
    calls["compile"] = ("compile", "a.yaml")
    npu = ("--target", "npu", "--set", "npu=RBLN-CA22", "--set", "max_seq_len=256", "--dry-run")
    calls["npu dry run"] = ("compile", "a.yaml", *npu)
    calls["list"] = ("list",)
    for name, call in calls.items():
        yield from fields(name, json.loads(command(*call, "--json")))
    machine = fields("doctor", json.loads(command("doctor", "--json")))
    yield from (fact for fact in machine if " is " not in fact)  # the values are this machine's
    lines = '{"prompt": "a"}\n{}\n'
    for line in command("run", chat, "--input", "-", *brief, input=lines).splitlines():
        yield from fields("batch", json.loads(line))


def routes(artifact):
    settings = {"max_tokens": 2, "temperature": 1, "top_p": 0.9, "seed": 1, "stop": ["zz"], "n": 2}
    ours = {"top_k": 5, "min_p": 0, "repetition_penalty": 1, "ignore_eos": True, "speculate": False}
    settings |= {"user": "a", "frequency_penalty": 0, "extra_body": ours}
    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    with serving(artifact("llama")) as server:
        client, asked = server.client, settings | {"logprobs": True, "top_logprobs": 1}
        text = settings | {"model": server.name, "prompt": "a", "logprobs": 1}
        answers = {
            "chat": [server.chat(**asked)],
            "chat stream": server.chat(**asked, **streamed),
            "completions": [client.completions.create(**text)],
            "completions stream": client.completions.create(**text, **streamed),
            "completions echo": [client.completions.create(**text, echo=True)],
            "models": [client.models.list()],
            "model": [client.models.retrieve(server.name)],
        }
        for name, records in answers.items():
            for record in records:
                yield from fields(name, record.to_dict())
        yield from fields("health", server.get("/health")[1])
        yield from fields("error", absent := server.get("/v1/models/absent")[1])
        yield f"the code {absent['error']['code']}"
        for body in ({"prompt": "a" * 9999}, {"prompt": "a", "best_of": 2}):
            refusal = json.loads(server.answer(server.open(body, "/v1/completions"))[1])
            yield f"the code {refusal['error']['code']}"
        own = (name for name in server.metrics() if not re.search(_NOT_OUR_METRICS, name))
        yield from (f"metric {name}" for name in own)
    names = [word for name in ("embedder", "ranker", "agent") for word in ("--model-name", name)]
    with serving(artifact("bert"), artifact("bert_reranker"), agent(artifact), *names) as server:
        record = server.client.embeddings.create(model="embedder", input="a", dimensions=2)
        yield from fields("embeddings", record.to_dict())
        for path in ("/v1/rerank", "/v2/rerank"):
            body = {"query": "a", "documents": ["b"], "top_n": 1, "return_documents": True}
            yield from fields(path, json.loads(server.answer(server.open(body, path))[1]))
        called = TOOL_CALL | {"model": "agent", "tools": [tool_models.CLOCK], "max_tokens": 90}
        called["extra_body"] = {"chat_template_kwargs": {"enable_thinking": False}}
        yield from fields("tool call", server.chat(**called).to_dict())
        for record in server.chat(**called, stream=True):
            yield from fields("tool call stream", record.to_dict())
        begun = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "<think>So"}]
        more = {"continue_final_message": True, "chat_template_kwargs": {"enable_thinking": True}}
        record = server.chat(model="agent", messages=begun, max_tokens=3, extra_body=more)
        yield from fields("thinking", record.to_dict())


KINDS = {
    "flags": lambda artifact: flags(),
    "recipe keys": lambda artifact: recipe_keys(),
    "Python names": lambda artifact: python_names(),
    "attributes": attributes,
    "names": lambda artifact: names(),
    "JSON fields": json_fields,
    "routes": routes,
}


def _compiled(model, **keys):
    folder = tiny.save(model, Path(model)) if isinstance(model, str) else model
    recipe = Path(f"{folder.name}.yaml")
    recipe.write_text(json.dumps({"model": str(folder), "target": "cpu", **keys}))
    return rbln_cli.compile(recipe).path


if __name__ == "__main__":
    path = Path(__file__).resolve().with_name(f"{rbln_cli.__version__}.json")
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        found = {kind: sorted(set(facts(_compiled))) for kind, facts in KINDS.items()}
    with path.open("x") as file:
        print(json.dumps(found, indent=0), file=file)
