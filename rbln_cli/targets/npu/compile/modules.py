"""Turns a checked recipe into optimum-rbln's options for each folder of an artifact, with as much
of each graph's inputs and caches as `--dry-run` shows."""

import math

import msgspec

from rbln_cli.artifact.manifest import Patches
from rbln_cli.compiler import vendor_config
from rbln_cli.compiler.encoder_settings import num_beams, summary_length
from rbln_cli.compiler.plan import ModelPlan
from rbln_cli.compiler.task_keys import INPUT_NAMES
from rbln_cli.compiler.vendor_config import Config, Inputs, VendorModule
from rbln_cli.errors import RecipeError
from rbln_cli.models.config import LayerConfig
from rbln_cli.models.family import ImageEncoder
from rbln_cli.targets.npu.compile import pipeline
from rbln_cli.targets.npu.compile.rules import LanguageModel
from rbln_cli.targets.npu.config import TOWER_SWITCHES
from rbln_cli.targets.npu.families import npu_family
from rbln_cli.units import ceil_div, parse_budget

MIN_BUCKET_TOKENS = 256


def plan_modules(
    base: ModelPlan, language: LanguageModel | None, dtype: str
) -> dict[str, VendorModule]:
    """By folder. Each has its own options: at the root, a batch size would reach a projector."""
    model, architecture = base.model, base.source.architecture
    if base.diffusion:
        return pipeline.plan_modules(base, dtype)
    if model.text and model.decoder:
        return {"": _seq2seq(base, dtype)}
    family = npu_family(architecture)
    modules = vendor_config.outer_modules(architecture, model.folders.values())
    modules[""].options = {key: bool(getattr(base.recipe, key)) for key in family.root_switches}
    for role, folder in model.folders.items():
        name = model.classes.get(role, architecture)
        if role == "vision" and base.vision and base.vision.patches:
            modules[folder] = _patch_tower(base, name, dtype)
        elif role == "vision":
            modules[folder] = _tower(base, name, dtype)
        elif language:
            modules[folder] = _language_model(language, name, dtype)
        else:
            modules[folder] = _text_encoder(base, name)
    if family.tower == "qformer" and isinstance(model.vision, ImageEncoder):
        # The vendor takes this key, which is a width elsewhere, for the number of patches.
        options = {"image_text_hidden_size": model.vision.tower.patches}
        modules["qformer"] = VendorModule("Blip2QFormerModel", options)
    return modules


def _language_model(language: LanguageModel, architecture: str, dtype: str) -> VendorModule:
    recipe, config, chip = language.recipe, language.config, language.chip
    options = dict(language.options)
    if recipe.num_devices:
        options["num_devices"] = recipe.num_devices
    if quantization := msgspec.to_builtins(recipe.quantization) or {}:
        options["quantization"] = quantization
    if recipe.memory_budget and not options["kvcache_num_blocks"]:
        options["memory_budget"] = parse_budget(recipe.memory_budget, chip.usable_bytes)
        if options["memory_budget"] > chip.usable_bytes:
            raise RecipeError(
                f"memory_budget {recipe.memory_budget} is more than {chip.name} has; use 100%"
            )

    def inputs(batch_size: int, length: int) -> Inputs:
        if options["use_inputs_embeds"]:
            return [["inputs_embeds", [batch_size, length, config.hidden_size], dtype]]
        return [["input_ids", [batch_size, length], "int64"]]

    graphs = {"prefill": inputs(1, options["prefill_chunk_size"])}
    if bucket := language.image_bucket:
        graphs[f"image_prefill_{bucket}"] = inputs(1, bucket)
    elif "image_prefill" in options["phases"]:
        graphs["image_prefill"] = graphs["prefill"]
    graphs |= {f"decoder_batch_{n}": inputs(n, 1) for n in options.get("decoder_batch_sizes", ())}
    metas = []
    for layer in config.layers:
        if layer.delta_net:
            metas += _state_metas(layer, options["batch_size"], dtype)
            continue
        block_size = layer.window or options["kvcache_block_size"]
        meta = {
            "shape": [1, layer.kv_heads, block_size, layer.head_dim],
            "layer_type": "sliding_attention" if layer.window else "full_attention",
            "dtype": "float8_e4m3fn" if quantization.get("kv_caches") == "fp8" else dtype,
        }
        metas += [meta, meta]  # keys, then values
    cache = vendor_config.cache_options(config.windows) | {"cache_metas": metas}
    return VendorModule(architecture, options, graphs, derived=cache)


def _state_metas(layer: LayerConfig, batch_size: int, dtype: str) -> list[Config]:
    """A recurrent layer keeps its convolution's last inputs, and a matrix for each head."""
    assert layer.delta_net
    key_dim = layer.delta_net.key_dim
    channels = 2 * layer.delta_net.key_heads * key_dim + layer.heads * layer.head_dim
    shapes = [layer.delta_net.taps - 1, channels], [layer.heads * key_dim, layer.head_dim]
    meta = {"layer_type": "linear_attention", "dtype": dtype}
    return [meta | {"shape": [batch_size, *shape]} for shape in shapes]


def _patch_tower(base: ModelPlan, architecture: str, dtype: str) -> VendorModule:
    """An image is padded to a size that was compiled."""
    assert base.vision and base.vision.patches
    patches, tokens = base.vision.patches, base.vision.tokens_per_tile
    width = base.config.vision_config.hidden_size
    asked = base.recipe.vision_tower
    options: Config = {"num_devices": (asked and asked.num_devices) or 1}  # or it takes the root's
    if npu_family(base.source.architecture).tower == "patch_positions":
        options["max_soft_tokens"] = [tokens]
        inputs: Inputs = [["inputs_embeds", [1, tokens * patches.merge**2, width], dtype]]
    else:
        sizes = [tokens]
        while sizes[-1] // 4 >= MIN_BUCKET_TOKENS:
            sizes.append(sizes[-1] // 4)
        options["max_seq_len"] = [_padded_patches(size, patches) for size in sizes]
        inputs = [["hidden_states", [options["max_seq_len"][0], width], dtype]]
    return VendorModule(architecture, options, {"compiled_model": inputs})


def _padded_patches(tokens: int, patches: Patches) -> int:
    """Each window is padded too. This holds any image up to four times as long as it is broad."""
    side = patches.window or 1
    heights = range(max(1, math.isqrt(tokens) // 2), math.isqrt(tokens) + 1)
    windows = max(ceil_div(rows, side) * ceil_div(tokens // rows, side) for rows in heights)
    return max(windows, ceil_div(tokens, side**2)) * (side * patches.merge) ** 2


def _tower(base: ModelPlan, architecture: str, dtype: str) -> VendorModule:
    assert base.vision
    recipe = base.recipe
    size = [base.vision.height, base.vision.width]
    options: Config = {}
    if base.vision.image_token_id is None:  # it feeds no language model
        options = {"batch_size": 1, "image_size": size}
        if npu_family(architecture).layer_outputs:
            options |= {key: bool(getattr(recipe, key)) for key in TOWER_SWITCHES}
    elif recipe.vision_tower and recipe.vision_tower.num_devices:
        options = {"num_devices": recipe.vision_tower.num_devices}
    inputs: Inputs = [["pixel_values", [1, 3, *size], dtype]]
    return VendorModule(architecture, options, {"compiled_model": inputs})


def _text_encoder(base: ModelPlan, architecture: str) -> VendorModule:
    assert base.text
    recipe, text = base.recipe, base.text
    options: Config = {"batch_size": text.batch_size}
    inputs: Inputs = [["input_ids", [text.batch_size, text.max_positions], "int64"]]
    if npu_family(architecture).max_inputs:
        asked = vendor_config.model_input_names(recipe, text)
        names = [name for name in INPUT_NAMES if name in asked]
        buckets = list(recipe.buckets or ())
        options["max_seq_len"] = buckets if len(buckets) > 1 else text.max_seq_len
        options["model_input_names"] = names
        inputs = [[name, [text.batch_size, text.max_seq_len], "int64"] for name in names]
    return VendorModule(architecture, options, {"compiled_model": inputs})


def _seq2seq(base: ModelPlan, dtype: str) -> VendorModule:
    """The vendor's batch has a row for each beam of each text."""
    assert base.text and base.model.decoder
    config = base.model.decoder.config
    rows = base.text.batch_size * num_beams(base.recipe, base.source)
    lengths = {"cross": base.text.max_seq_len, "self": summary_length(base.recipe, base.model)}
    options = {
        "batch_size": rows,
        "enc_max_seq_len": lengths["cross"],
        "dec_max_seq_len": lengths["self"],
        "use_attention_mask": bool(base.recipe.use_attention_mask),
    }
    graphs: dict[str, Inputs] = {
        "encoder": [["input_ids", [1, lengths["cross"]], "int64"]],
        "decoder": [["input_ids", [rows, 1], "int64"]],
    }
    for kind, length in lengths.items():
        shape = [rows, config.layer.heads, length, config.layer.head_dim]
        for index in range(2 * len(config.windows)):  # each layer's keys and values
            graphs["decoder"].append([f"{kind}_key_value_states_{index}", shape, dtype])
    return VendorModule(base.source.architecture, options, graphs)
