"""Every key that a recipe may hold. The JSON Schema and the reference page come from here."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from rbln_cli.sampling import GuidanceScale, Search, Steps
from rbln_cli.tasks import TaskName

Count = Annotated[int, Meta(ge=1, le=1 << 24)]
Natural = Annotated[int, Meta(ge=0, le=1 << 24)]
Name = Annotated[str, Meta(min_length=1)]
TargetName = Literal["cpu", "cuda", "npu"]
Dtype = Literal["float32", "bfloat16", "float16"]
Side = Annotated[int, Meta(ge=1, le=4096)]
BASE_NAMES = ("base", "none")  # adapter names that select the base model
MAX_BITS = 16  # int8 takes 8.25 with its scales, and more where a matrix is padded


def _doc(text: str) -> Meta:
    return Meta(description=text)


class Section(Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    pass


class Quantization(Section, frozen=True, kw_only=True):
    weights: Annotated[
        Literal["int8", "int4", "fp8", "fp16"] | None,
        _doc("The format of weight matrices; fp8 is for npu only. Default: `dtype`."),
    ] = None
    bits: Annotated[
        Annotated[float, Meta(ge=4, le=MAX_BITS)] | None,
        _doc("A chat model's mean bits a weight, at most. Give this or `weights`."),
    ] = None
    kv_caches: Annotated[
        Literal["fp8", "fp16"] | None,
        _doc("The KV cache's format. Default: 16 bits, or float32 when `dtype` is."),
    ] = None
    activations: Annotated[
        Literal["int8", "fp8", "fp16"] | None, _doc("npu only: the format of activations.")
    ] = None
    format: Annotated[Literal["rbln"] | None, _doc("npu only: passed to optimum-rbln.")] = None
    dynamic: Annotated[bool | None, _doc("npu only: passed to optimum-rbln.")] = None


class Adapter(Section, frozen=True, kw_only=True):
    path: Annotated[Name, _doc("A PEFT folder or hub id; for a pipeline, also a LoRA's file.")]
    weight_name: Annotated[
        Name | None, _doc("For a pipeline: the file to take from a `path` that has several.")
    ] = None
    scaling_factor: Annotated[
        Annotated[float, Meta(ge=-1e6, le=1e6)], _doc("Multiplies the adapter's own scale.")
    ] = 1.0


class VendorAdapter(Section, frozen=True, kw_only=True):
    lora_name: Annotated[Name, _doc("The adapter's name.")]
    lora_path: Annotated[Name, _doc("A PEFT folder or hub id.")]
    lora_int_id: Annotated[Count | None, _doc("Sets the order of the adapters.")] = None
    scaling_factor: Annotated[float, _doc("Multiplies the adapter's own scale.")] = 1.0


class LoraConfig(Section, frozen=True, kw_only=True):
    adapters: Annotated[tuple[VendorAdapter, ...], _doc("One entry for each adapter.")] = ()
    max_lora_rank: Annotated[Count | None, _doc("The highest rank to accept.")] = None


class Generation(Search, frozen=True, kw_only=True):
    system: Annotated[str | None, _doc("The system prompt.")] = None
    steps: Annotated[Steps | None, _doc("text-to-image: steps of denoising.")] = None
    guidance_scale: Annotated[
        GuidanceScale | None, _doc("text-to-image: how closely to follow the prompt.")
    ] = None
    negative_prompt: Annotated[str | None, _doc("text-to-image: what to steer away from.")] = None


class Bench(Section, frozen=True, kw_only=True):
    prompt_tokens: Annotated[tuple[Count, ...] | None, _doc("Prompt lengths to sweep.")] = None
    new_tokens: Annotated[tuple[Count, ...] | None, _doc("Reply lengths to sweep.")] = None
    batch_sizes: Annotated[tuple[Count, ...] | None, _doc("Batch sizes to sweep.")] = None
    depth: Annotated[
        tuple[Natural, ...] | None,
        _doc("Context lengths to sweep: tokens already cached before the prompt."),
    ] = None
    steps: Annotated[tuple[Steps, ...] | None, _doc("A pipeline's steps, to sweep.")] = None
    repeats: Annotated[Count | None, _doc("Timed runs of each case.")] = None


class VisionTower(Section, frozen=True, kw_only=True):
    quantization: Annotated[
        Quantization | None, _doc("Default: a tower that feeds a decoder is not quantized.")
    ] = None
    image_size: Annotated[Side | tuple[Side, ...] | None, _doc("Same as at the top level.")] = None
    interpolate_pos_encoding: Annotated[bool | None, _doc("Same as at the top level.")] = None
    batch_size: Annotated[Count | None, _doc("npu only: the tower's batch size.")] = None
    num_devices: Annotated[Count | None, _doc("npu only: the tower's tensor-parallel size.")] = None


class Component(Section, frozen=True, kw_only=True):
    """Keys for one module of a pipeline."""

    quantization: Annotated[
        Quantization | None, _doc("Default: as at the top level, but none for a text encoder.")
    ] = None
    dtype: Annotated[
        Dtype | None, _doc("The module's own. Without `quantization` here, it is not quantized.")
    ] = None
    batch_size: Annotated[
        Count | None, _doc("npu only, for the UNet. Default: 2 with guidance, and otherwise 1.")
    ] = None


class DecoderKeys(Section, frozen=True, kw_only=True):
    """Keys that may appear at the top level of a recipe, or under `language_model:`."""

    max_seq_len: Annotated[
        Count | tuple[Count, ...] | None,
        _doc(
            "Maximum tokens in a prompt and its reply, or in a text. Default: the model's limit. "
            "An encoder takes a list of lengths, which an NPU pads to."
        ),
    ] = None
    batch_size: Annotated[
        Count | None,
        _doc("Maximum concurrent requests. Default: the largest `decoder_batch_sizes`, or 1."),
    ] = None
    decoder_batch_sizes: Annotated[
        tuple[Count, ...] | None,
        _doc("Batch sizes to compile a decode graph for, besides `batch_size`."),
    ] = None
    prefill_chunk_size: Annotated[
        Count | None, _doc("Tokens in a prefill step. Default: 256; for an encoder on cpu, 512.")
    ] = None
    image_prefill_chunk_size: Annotated[
        Count | None,
        _doc("Tokens in a prefill step with a Gemma image. Default: one image's tokens."),
    ] = None
    kvcache_block_size: Annotated[
        Count | None, _doc("Tokens in a block of the KV cache. Default: 16.")
    ] = None
    kvcache_num_blocks: Annotated[
        Natural | None,
        _doc("Blocks for full-attention layers. Default, or 0: all that fit, up to a full batch."),
    ] = None
    state_snapshots: Annotated[
        Natural | None,
        _doc(
            "States of recurrent layers that the prefix cache may keep. "
            "Default: three for each request of a batch, and three more."
        ),
    ] = None
    memory_budget: Annotated[
        Name | None,
        _doc("Memory for the whole model, such as 12GB or 80%. It sets the block count."),
    ] = None
    quantization: Annotated[Quantization | None, _doc("Weight and KV cache formats.")] = None
    output_hidden_states: Annotated[
        bool | None, _doc("Lets the Python API return every layer's hidden states.")
    ] = None
    lora_config: Annotated[LoraConfig | None, _doc("optimum-rbln's form of `adapters`.")] = None
    attn_impl: Annotated[
        Literal["eager", "flash_attn"] | None, _doc("npu only: the attention implementation.")
    ] = None
    kvcache_partition_len: Annotated[
        Count | None, _doc("npu only: tokens in a flash attention partition.")
    ] = None
    num_devices: Annotated[Count | None, _doc("npu only: the tensor-parallel size.")] = None
    tensor_parallel_size: Annotated[Count | None, _doc("Alias of `num_devices`.")] = None
    use_inputs_embeds: Annotated[bool | None, _doc("Default: inferred.")] = None
    use_attention_mask: Annotated[bool | None, _doc("Default: inferred.")] = None
    use_position_ids: Annotated[bool | None, _doc("Default: inferred.")] = None
    logits_to_keep: Annotated[Natural | None, _doc("Default: inferred.")] = None
    phases: Annotated[
        tuple[Literal["prefill", "image_prefill", "decode"], ...] | None, _doc("Default: inferred.")
    ] = None


class Vlm(Section, frozen=True, kw_only=True):
    language_model: Annotated[
        DecoderKeys | None, _doc("optimum-rbln's section for the decoder's keys.")
    ] = None
    vision_tower: Annotated[VisionTower | None, _doc("Same as at the top level.")] = None


class Keys(DecoderKeys, frozen=True, kw_only=True):
    """Keys that may appear at the top level of a recipe, or under one of its `targets:`."""

    model: Annotated[
        Name | None, _doc("A hub id, a folder or a GGUF file. The only required key.")
    ] = None
    gguf_file: Annotated[
        Name | None, _doc("The GGUF file to take from a `model` that has several.")
    ] = None
    revision: Annotated[Name | None, _doc("A hub branch, tag or commit.")] = None
    variant: Annotated[
        Name | None, _doc("Which of a pipeline's weights to take, such as fp16.")
    ] = None
    subfolder: Annotated[str | None, _doc("The checkpoint's folder inside `model`.")] = None
    cache_dir: Annotated[Name | None, _doc("Where downloads are kept.")] = None
    force_download: Annotated[bool | None, _doc("Download files even if they are cached.")] = None
    local_files_only: Annotated[bool | None, _doc("Never use the network.")] = None
    task: Annotated[TaskName | None, _doc("Default: the architecture's own task.")] = None
    output: Annotated[
        Name | None, _doc("The artifact's folder. Default: `artifacts/<recipe name>`.")
    ] = None
    dtype: Annotated[
        Dtype | None,
        _doc("The format of weights that are not quantized. Default: the checkpoint's."),
    ] = None
    adapters: Annotated[
        dict[str, Name | Adapter | None] | None,
        _doc("LoRA adapters by name: each a PEFT folder or hub id, or a mapping."),
    ] = None
    image: Annotated[
        dict[str, Any] | None, _doc("Options of the checkpoint's own image processor.")
    ] = None
    image_size: Annotated[
        Side | tuple[Side, ...] | None,
        _doc("The size of images in or out: a side, or height and width. Default: the model's."),
    ] = None
    max_image_tokens: Annotated[
        Annotated[int, Meta(ge=1, le=1 << 14)] | None,
        _doc(
            "The most tokens that an image becomes, for a model whose images keep their shape. "
            "Default: the checkpoint's, up to 4,096 and half of `max_seq_len`."
        ),
    ] = None
    interpolate_pos_encoding: Annotated[
        bool | None, _doc("Lets CLIP, SigLIP and BLIP-2 take another `image_size`.")
    ] = None
    output_attentions: Annotated[
        bool | None, _doc("Lets the Python API return an encoder's attention weights.")
    ] = None
    pooling: Annotated[
        Literal["mean", "max", "cls", "last"] | None,
        _doc("How `embed` pools a text's tokens. Default: the checkpoint's; see Models."),
    ] = None
    normalize: Annotated[
        bool | None, _doc("Whether embeddings have length 1. Default: the checkpoint's, or no.")
    ] = None
    enc_max_seq_len: Annotated[
        Count | None, _doc("Maximum tokens in a text to summarize. Default: `max_seq_len`.")
    ] = None
    dec_max_seq_len: Annotated[
        Count | None, _doc("Maximum tokens in a summary. Default: the model's limit.")
    ] = None
    generation: Annotated[Generation | None, _doc("Defaults for `run`.")] = None
    bench: Annotated[Bench | None, _doc("Defaults for `bench`.")] = None
    vision_tower: Annotated[VisionTower | None, _doc("Keys for the vision tower.")] = None
    vision_model: Annotated[VisionTower | None, _doc("Alias of `vision_tower`.")] = None
    language_model: Annotated[
        DecoderKeys | None, _doc("The vendor's place for the decoder's keys.")
    ] = None
    text_model: Annotated[DecoderKeys | None, _doc("Alias of `language_model`.")] = None
    vlm: Annotated[Vlm | None, _doc("optimum-rbln's section for ColPali's keys.")] = None
    text_encoder: Annotated[Component | None, _doc("Keys for a pipeline's text encoder.")] = None
    text_encoder_2: Annotated[Component | None, _doc("The same keys, for XL's second one.")] = None
    unet: Annotated[Component | None, _doc("The same keys, for its UNet.")] = None
    vae: Annotated[Component | None, _doc("The same keys, for its VAE decoder.")] = None
    scheduler: Annotated[
        Name | None, _doc("A class of diffusers, such as LCMScheduler. Default: the pipeline's.")
    ] = None
    scheduler_config: Annotated[
        dict[str, Any] | None, _doc("Settings of the scheduler to change.")
    ] = None
    model_input_names: Annotated[tuple[str, ...] | None, _doc("Default: inferred.")] = None
    npu: Annotated[Name | None, _doc("npu only: the device to compile for, such as RBLN-CA22.")] = (
        None
    )
    device: Annotated[
        tuple[Natural, ...] | None, _doc("npu only: the devices to run on. Default: from 0.")
    ] = None
    device_map: Annotated[
        dict[str, tuple[Natural, ...]] | None,
        _doc("npu only: other devices for some graphs or submodules, by name."),
    ] = None
    activate_profiler: Annotated[bool | None, _doc("npu only: turns on the SDK's profiler.")] = None
    timeout: Annotated[Count | None, _doc("npu only: seconds to wait for a device.")] = None
    rbln_config: Annotated[
        dict[str, Any] | None, _doc("npu only: passed to optimum-rbln unchanged.")
    ] = None


class RecipeFile(Keys, frozen=True, kw_only=True):
    """A recipe for rbln."""

    target: Annotated[
        Literal["auto", "cpu", "cuda", "npu"] | None,
        _doc("Default: auto, which is npu if there is an NPU, and otherwise cpu."),
    ] = None
    targets: Annotated[
        dict[TargetName, Keys | None] | None, _doc("Keys that apply to one target only.")
    ] = None


class Recipe(Keys, frozen=True, kw_only=True):
    """A recipe resolved for one target, with no aliases and with absolute paths."""

    model: str
    target: TargetName
    adapters: dict[str, Adapter] = {}  # type: ignore[assignment]
    max_seq_len: Count | None = None  # the longest of `buckets`
    buckets: tuple[Count, ...] | None = None
    image_size: tuple[Side, Side] | None = None

    def batch_sizes(self) -> tuple[int, list[int]]:
        """The batch size, and the decode graphs' sizes in descending order. Those always include
        the batch size, because an NPU compiles a list without it and then fails."""
        sizes = self.decoder_batch_sizes or ()
        batch_size = self.batch_size or max(sizes, default=1)
        return batch_size, sorted({batch_size, *sizes}, reverse=True)
