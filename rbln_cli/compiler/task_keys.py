"""Finds the keys of a recipe that do not suit its model's task."""

from rbln_cli.artifact.recipe_keys import COMPONENTS
from rbln_cli.checkpoint.audit import is_chat
from rbln_cli.compiler.tower_settings import predicts_pixels
from rbln_cli.errors import RecipeError, suggest
from rbln_cli.models.family import PatchEncoder, TorchModel
from rbln_cli.recipe.schema import Recipe
from rbln_cli.sampling import CHAT_KEYS, DENOISING_KEYS, SEARCH_KEYS

INPUT_NAMES = ("input_ids", "attention_mask", "token_type_ids", "position_ids")


def check_task_keys(recipe: Recipe, model: TorchModel) -> None:
    errors = []
    search_keys = [key for key in SEARCH_KEYS if getattr(recipe.generation, key, None) is not None]
    if is_chat(model) and search_keys:
        errors.append(f"generation.{search_keys[0]} is for the task summarize; remove it")
    chat_keys = [key for key in CHAT_KEYS if getattr(recipe.generation, key, None) is not None]
    if model.decoder and model.text and chat_keys:
        errors.append(f"generation.{chat_keys[0]} is for the task chat; remove it")
    for key in DENOISING_KEYS:
        if getattr(recipe.generation, key, None) is not None:
            errors.append(f"generation.{key} is for the task text-to-image; remove it")
    if model.decoder and len(recipe.buckets or ()) > 1:
        length = recipe.max_seq_len
        errors.append(f"max_seq_len can be a list only for an encoder; set it to {length}")
    lacks_them = model.decoder or (model.text and not model.text.gives_attentions)
    if recipe.output_attentions and (lacks_them or predicts_pixels(model)):
        errors.append(
            "output_attentions is for CLIP, SigLIP, DINOv2, BERT, RoBERTa, XLM-R and DistilBERT; "
            "remove it"
        )
    if model.text:
        for name in set(recipe.model_input_names or ()) - set(INPUT_NAMES):
            errors.append(f"model_input_names cannot have '{name}'; {suggest(name, INPUT_NAMES)}")
    if errors:
        raise RecipeError("\n".join(errors))


def keys_for_other_models(recipe: Recipe, model: TorchModel) -> list[str]:
    """The recipe's keys that concern a part which this model lacks."""
    is_pipeline = "unet" in model.roles
    parts: dict[tuple[str, ...], object] = {
        ("image", "vision_tower", "interpolate_pos_encoding"): model.vision,
        ("image_size",): model.vision or is_pipeline,
        ("scheduler", "scheduler_config"): is_pipeline,
        ("batch_size", "prefill_chunk_size"): not is_pipeline,
        **{(role,): role in model.roles for role in COMPONENTS},
        ("max_image_tokens",): isinstance(model.vision, PatchEncoder),
        ("state_snapshots",): is_chat(model),
        ("max_seq_len",): model.text or model.decoder,
        ("generation",): model.decoder or is_pipeline,
        ("enc_max_seq_len", "dec_max_seq_len"): model.text and model.decoder,
        ("pooling",): model.text and model.embedding,
        ("normalize",): model.embedding,
    }
    unusable = (key for keys, part in parts.items() if not part for key in keys)
    keys = [key for key in unusable if getattr(recipe, key) not in (None, {})]
    if model.text and model.decoder:  # a beam search has no use for these
        given = (k for k in ("stop", "speculate", "system") if getattr(recipe.generation, k, None))
        keys += [f"generation.{key}" for key in given]
    return keys
