"""Turns a checked recipe into optimum-rbln's options for each folder of an artifact, with as much
of each graph's inputs and caches as `--dry-run` shows."""

import msgspec

from rbln_cli.compiler import vendor_config
from rbln_cli.compiler.encoder_settings import INPUT_NAMES, num_beams, summary_length
from rbln_cli.compiler.plan import ModelPlan
from rbln_cli.compiler.vendor_config import Config, Inputs, VendorModule
from rbln_cli.errors import RecipeError
from rbln_cli.models.family import ImageEncoder
from rbln_cli.targets.npu.compile.rules import LanguageModel
from rbln_cli.targets.npu.config import TOWER_SWITCHES
from rbln_cli.targets.npu.families import npu_family
from rbln_cli.units import parse_budget


def plan_modules(
    base: ModelPlan, language: LanguageModel | None, dtype: str
) -> dict[str, VendorModule]:
    """By folder. Each has its own options: at the root, a batch size would reach a projector."""
    model, architecture = base.model, base.source.architecture
    if model.text and model.decoder:
        return {"": _seq2seq(base, dtype)}
    family = npu_family(architecture)
    modules = vendor_config.outer_modules(architecture, model.folders.values())
    modules[""].options = {key: bool(getattr(base.recipe, key)) for key in family.root_switches}
    for role, folder in model.folders.items():
        name = model.classes.get(role, architecture)
        if role == "vision":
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

    prefills = [phase for phase in options["phases"] if phase != "decode"]
    graphs = {phase: inputs(1, options["prefill_chunk_size"]) for phase in prefills}
    graphs |= {f"decoder_batch_{n}": inputs(n, 1) for n in options.get("decoder_batch_sizes", ())}
    metas = []
    for window in config.windows:
        block_size = window or options["kvcache_block_size"]
        meta = {
            "shape": [1, config.layer.kv_heads, block_size, config.layer.head_dim],
            "layer_type": "sliding_attention" if window else "full_attention",
            "dtype": "float8_e4m3fn" if quantization.get("kv_caches") == "fp8" else dtype,
        }
        metas += [meta, meta]  # keys, then values
    cache = vendor_config.cache_options(config.windows) | {"cache_metas": metas}
    return VendorModule(architecture, options, graphs, derived=cache)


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
