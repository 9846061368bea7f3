import jsonschema
import pytest
import yaml

from rbln_cli import RecipeError
from rbln_cli.recipe.load import find_recipe, load_recipe, shipped_recipes
from rbln_cli.recipe.reference import json_schema


@pytest.fixture
def read(here):
    def read(text, *assignments, encoding="utf-8"):
        (here / "sub").mkdir(exist_ok=True)
        (here / "sub/r.yaml").write_bytes(text.encode(encoding))
        return load_recipe(here / "sub/r.yaml", assignments)

    return read


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "model: a\nbatch_sise: 2",
            r"r\.yaml:2: unknown key 'batch_sise'; did you mean 'batch_size'",
        ),
        ("model: a\ntemperature: 1", r":2: .*belongs under 'generation:'"),
        ("model: a\ntargets:\n  npu:\n    num_device: 1", r":4: .*did you mean 'num_devices'"),
        ("model: a\ntargets: {gpu: {}}", r":2: .*'gpu'"),
        (
            "model: a\nbatch_size: 1\nbatch_size: 2",
            r":3: 'batch_size' is repeated, first on line 2",
        ),
        ("model: a\ngeneration:\n\tseed: 1", r":3: .*tab"),
        ("model: a\nbatch_size: 0\ndtype: f32", r":2: batch_size cannot be '0'.*>= 1\n.*:3: dtype"),
        ("model: a\nbatch_size: true", r":2: .*whole number"),
        ("model: a\nquantization: int8", r":2: quantization must be a mapping"),
        ("model: a\nmemory_budget: lots", "'lots' is not a size"),
        ("model: a\nmemory_budget: 1GB\nkvcache_num_blocks: 9", "not both"),
        ("model: a\nquantization: {weights: int8, bits: 5}", "weights or quantization.bits, not"),
        ("model: a\nadapters: {../x: b}", "cannot name an adapter"),
        ("model: a\nadapters: {base: b}", "no adapter"),
        ("model: a\n---\nmodel: b", "several"),
        ("batch_size: 2", "names no model"),
        ("# nothing", "is empty"),
        ("- a", "must be a mapping"),
        ("model: a\nimage: " + "[" * 5000, "nested deeper"),
        ("model: a\nimage: &a {x: *a}", "aliases"),
        ("model: a\n#" + "x" * 300_000, "limit of 256,000"),
    ],
    ids=lambda text: text[:30],
)
def test_an_error_is_named_with_its_line(text, message, read):
    with pytest.raises(RecipeError, match=message):
        read(text)


def test_later_layers_win_even_with_false_and_zero(read):
    text = """
    model: a
    batch_size: 1
    max_seq_len: 10
    language_model: {batch_size: 2, prefill_chunk_size: 7}
    generation: {temperature: 0.7, ignore_eos: true, seed: 3}
    targets:
      cpu: {max_seq_len: 20, quantization: {weights: int8, kv_caches: fp8}, kvcache_num_blocks: 9}
      npu: {max_seq_len: 30, tensor_parallel_size: 4}
    """
    recipe = read(
        text, "generation.temperature=0", "generation.ignore_eos=false", "quantization.weights=null"
    )
    assert (recipe.batch_size, recipe.prefill_chunk_size, recipe.max_seq_len) == (2, 7, 20)
    assert (
        recipe.generation.temperature,
        recipe.generation.ignore_eos,
        recipe.generation.seed,
    ) == (0, False, 3)
    assert (recipe.quantization.weights, recipe.quantization.kv_caches) == (None, "fp8")
    assert read(text, "max_seq_len=5").max_seq_len == 5
    assert read(text, "memory_budget=1GB").kvcache_num_blocks is None
    assert (read(text, "target=npu").max_seq_len, read(text, "target=npu").num_devices) == (30, 4)


@pytest.mark.parametrize(
    "first, later", [("weights: int8", "bits: 5"), ("bits: 5", "weights: int8")]
)
def test_the_later_of_weights_and_bits_wins(read, first, later):
    top = f"model: a\nquantization: {{{first}, kv_caches: fp8}}\n"
    expected = read(f"model: a\nquantization: {{{later}, kv_caches: fp8}}").quantization
    assert read(top, "quantization." + later.replace(": ", "=")).quantization == expected
    assert read(f"{top}language_model: {{quantization: {{{later}}}}}").quantization == expected
    assert read(f"{top}targets: {{cpu: {{quantization: {{{later}}}}}}}").quantization == expected


def test_the_schema_decides_what_a_scalar_is(read):
    recipe = read(
        "model: a\nrevision: 1e10\nmax_seq_len: '8_192'\nadapters: {no: x/y, 2024: x/z}\n"
        "generation: {min_p: 1e-5, stop: no, system: 1.10}\n"
        "image: {do_pan_and_scan: off, resample: 3}",
        "decoder_batch_sizes=1,2",
    )
    assert (recipe.revision, recipe.max_seq_len, list(recipe.adapters)) == (
        "1e10",
        8192,
        ["no", "2024"],
    )
    assert (recipe.generation.min_p, recipe.generation.stop, recipe.generation.system) == (
        1e-5,
        ("no",),
        "1.10",
    )
    assert (recipe.image, recipe.decoder_batch_sizes) == (
        {"do_pan_and_scan": False, "resample": 3},
        (1, 2),
    )
    assert read("model: a", "generation.system=Note: a=b # c").generation.system == "Note: a=b # c"


def test_paths_are_relative_to_where_they_were_written(read, here, monkeypatch):
    monkeypatch.setenv("HOME", str(here / "home"))
    (here / "sub/models/a").mkdir(parents=True)
    recipe = read("model: models/a\noutput: out\nadapters: {a: ~/x, b: org/name}", "adapters.c=./c")
    assert (recipe.model, recipe.output) == (str(here / "sub/models/a"), str(here / "sub/out"))
    assert [a.path for a in recipe.adapters.values()] == [
        str(here / "home/x"),
        "org/name",
        str(here / "c"),
    ]
    assert read("model: a").output == str(here / "artifacts/r")


def test_the_vendors_lora_config_and_yaml_merges_work(read):
    entries = "[{lora_int_id: 2, lora_name: b, lora_path: o/b}, "
    entries += "{lora_int_id: 1, lora_name: a, lora_path: o/a}]"
    recipe = read(f"model: m\nlanguage_model: {{lora_config: {{adapters: {entries}}}}}")
    assert [(name, a.path) for name, a in recipe.adapters.items()] == [("a", "o/a"), ("b", "o/b")]
    assert read("model: m\ntargets:\n  npu: &n {batch_size: 3}\n  cpu: {<<: *n}").batch_size == 3


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_every_encoding_and_line_ending_reads_the_same(encoding, read):
    text = "model: a\ngeneration:\n  system: |\n    Réponds\n    짧게\n"
    assert read(text.replace("\n", "\r\n"), encoding=encoding) == read(text)


def test_shipped_recipes_are_found_by_name_and_fit_the_json_schema(here):
    assert {"gemma3", "gemma3-1b", "smolvlm", "smollm2"} <= shipped_recipes().keys()
    validator = jsonschema.Draft202012Validator(json_schema())
    for name, path in shipped_recipes().items():
        assert find_recipe(name) == find_recipe(f"{name}.yaml") == path and load_recipe(path).model
        validator.validate(yaml.safe_load(path.read_text()))
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"model": "a", "batch_sise": 1}, json_schema())
    (here / "gemma3.yaml").write_text("model: mine")
    assert load_recipe(find_recipe("gemma3.yaml")).model == "mine"
