"""A language model's options on an NPU, and all that the vendor's compiler would refuse or get
wrong in them. The rules that every target has are in `compiler.decoder_rules`."""

import math
from collections.abc import Iterator

from msgspec.structs import replace

from rbln_cli.compiler import decoder_rules
from rbln_cli.compiler.plan import ModelPlan
from rbln_cli.models.config import TextConfig
from rbln_cli.targets.npu.chips import (
    CHUNK_MULTIPLE,
    IMAGE_BUCKET_MULTIPLE,
    MAX_DELTA_CHUNK_SIZE,
    MIN_PARTITION_LEN,
    REBEL,
    Chip,
)
from rbln_cli.targets.npu.config import Config, max_blocks, min_blocks
from rbln_cli.targets.npu.families import USE_CPU, npu_family
from rbln_cli.units import ceil_pow2, round_up

IMAGE_PHASE_CHUNK_SIZE = 256  # the vendor's default
INPUT_SWITCHES = ("use_inputs_embeds", "use_attention_mask", "use_position_ids")


class LanguageModel:
    def __init__(self, base: ModelPlan, config: TextConfig, chip: Chip) -> None:
        self.recipe, self.config, self.chip = base.recipe, config, chip
        self.has_head = base.text is None  # without one, it has only a prefill
        if base.text:  # the vendor prefills a batch row by row, so more rows would only add cache
            sizes = {"batch_size": 1, "decoder_batch_sizes": None}
            self.recipe = replace(base.recipe, max_seq_len=base.text.max_seq_len, **sizes)
        self.family = npu_family(base.source.architecture)
        self.image_phase = self.family.image_phase
        self.is_recurrent = decoder_rules.is_recurrent(config)
        self.image_tokens = decoder_rules.bidirectional_tokens(base.vision)
        self.image_bucket = 0  # the size of image_prefill, where it is not the text's
        if self.family.image_buckets:
            tokens = base.vision.tokens_per_tile if base.vision else 1
            self.image_tokens, self.image_bucket = None, round_up(tokens, IMAGE_BUCKET_MULTIPLE)
        self.options = self._options(takes_embeddings=bool(base.vision) or self.image_phase)

    def _options(self, takes_embeddings: bool) -> Config:
        """In the vendor's words, with its defaults written out."""
        recipe = self.recipe
        options = decoder_rules.batch_and_length(recipe, self.config)
        flash = recipe.attn_impl == "flash_attn" or bool(recipe.kvcache_partition_len)
        partition = recipe.kvcache_partition_len or self.chip.default_partition_len
        default_blocks = 0 if flash else options["batch_size"]  # 0 lets the vendor fit them
        chunk = recipe.prefill_chunk_size or self._default_chunk_size(options["max_seq_len"])
        masked = self.image_phase or not self.config.causal
        # With no mask, REBEL's flash attention needs a batch sorted by length, and a recurrent
        # state cannot leave its row.
        unsorted = self.is_recurrent and flash and self.chip is REBEL and options["batch_size"] > 1
        wants_mask = bool(recipe.use_attention_mask) and self.family.takes_mask
        options |= {
            "attn_impl": "flash_attn" if flash else "eager",
            "kvcache_partition_len": partition if flash else None,
            "kvcache_block_size": partition if flash else options["max_seq_len"],
            "kvcache_num_blocks": recipe.kvcache_num_blocks or default_blocks,
            "prefill_chunk_size": chunk,
            "use_inputs_embeds": takes_embeddings or bool(recipe.use_inputs_embeds),
            "use_attention_mask": masked or unsorted or wants_mask,
            "use_position_ids": masked,
            "logits_to_keep": 1 if self.has_head and recipe.logits_to_keep != 0 else 0,
            "output_hidden_states": bool(recipe.output_hidden_states),
            "phases": decoder_rules.phases(self.image_phase) if self.has_head else ["prefill"],
        }
        if self.image_phase:  # without one, even a text-only Gemma 3's prefill is bidirectional
            options["image_prefill_chunk_size"] = (
                [self.image_bucket] if self.image_bucket else chunk
            )
        if self.is_recurrent:  # a decode step updates every row's state
            options["decoder_batch_sizes"] = [options["batch_size"]]
            options["gdn_chunk_size"] = math.gcd(chunk, MAX_DELTA_CHUNK_SIZE)
        if not self.has_head:
            del options["decoder_batch_sizes"]
        if None not in self.config.windows:  # no layer is paged, so blocks cost nothing
            options["kvcache_num_blocks"] = max_blocks(options)
        return options

    def _default_chunk_size(self, max_seq_len: int) -> int:
        if not self.config.causal:
            return max_seq_len
        shares_chunk = self.image_phase and not self.image_bucket
        usual = IMAGE_PHASE_CHUNK_SIZE if shares_chunk else self.chip.default_chunk_size
        return self.image_tokens or usual

    def notes(self) -> Iterator[str]:
        if self.options["kvcache_num_blocks"] > (limit := max_blocks(self.options)):
            yield f"kvcache_num_blocks is above the {limit} that a full batch can use"

    def errors(self) -> Iterator[str]:
        yield from decoder_rules.errors(self.recipe, self.config, self.options["phases"])
        yield from self._chunk_errors()
        yield from self._bucket_errors()
        yield from self._window_errors()
        yield from self._state_errors()
        yield from self._attention_errors()
        yield from self._block_errors()
        for key in INPUT_SWITCHES:
            if getattr(self.recipe, key) not in (None, self.options[key]):
                value = str(self.options[key]).lower()
                yield f"{key} must be {value}, or this model fails or answers wrongly; leave it out"

    def _chunk_errors(self) -> Iterator[str]:
        chunk, image = self.options["prefill_chunk_size"], self.image_tokens
        if not self.config.causal:
            yield from self._bidirectional_errors()
        elif image and image % CHUNK_MULTIPLE:
            yield (
                f"this model's images have {image} tokens, and the NPU needs a multiple of "
                f"{CHUNK_MULTIPLE}; {USE_CPU}"
            )
        elif image and chunk != image:
            yield f"prefill_chunk_size {chunk} must equal an image's tokens; set it to {image}"
        elif chunk % CHUNK_MULTIPLE:
            valid = ceil_pow2(max(chunk, CHUNK_MULTIPLE))
            yield (
                f"prefill_chunk_size {chunk} must be a multiple of {CHUNK_MULTIPLE}, such as "
                f"{valid}"
            )
        else:
            # The vendor does not check this, and a padded last chunk then runs past the cache.
            for key in ("max_seq_len", "kvcache_partition_len"):
                if (size := self.options[key]) and size % chunk:
                    least = 1 if key == "max_seq_len" else MIN_PARTITION_LEN
                    yield (
                        f"{key} {size} must be a multiple of prefill_chunk_size {chunk}, such as "
                        f"{max(round_up(least, chunk), size // chunk * chunk)}"
                    )
        asked, needed = self.recipe.image_prefill_chunk_size, image or chunk
        if self.image_phase and not self.image_bucket and asked not in (None, needed):
            yield f"image_prefill_chunk_size {asked} must equal the text's; set it to {needed}"

    def _bucket_errors(self) -> Iterator[str]:
        if not (bucket := self.image_bucket):
            return
        if (asked := self.recipe.image_prefill_chunk_size) not in (None, bucket):
            yield f"image_prefill_chunk_size {asked} must be {bucket} for this model; leave it out"
        key = "kvcache_partition_len" if self.options["kvcache_partition_len"] else "max_seq_len"
        if self.options[key] < bucket:
            yield (
                f"{key} {self.options[key]} must hold an image's chunk of {bucket}; raise it, or "
                "lower max_image_tokens"
            )

    def _state_errors(self) -> Iterator[str]:
        if not self.is_recurrent:
            return
        if set(self.recipe.decoder_batch_sizes or ()) - {self.options["batch_size"]}:
            yield "recurrent layers always decode a whole batch; leave decoder_batch_sizes out"
        if self.recipe.logits_to_keep == 0:
            yield "logits_to_keep must be 1 with recurrent layers, or their prefill fails"

    def _bidirectional_errors(self) -> Iterator[str]:
        """Tokens see those after them only within a chunk, so a whole text must be one."""
        length, chunk = self.options["max_seq_len"], self.options["prefill_chunk_size"]
        if length % CHUNK_MULTIPLE:
            valid = round_up(length, CHUNK_MULTIPLE)
            yield f"max_seq_len {length} must be a multiple of {CHUNK_MULTIPLE}, such as {valid}"
        if chunk != length:
            yield f"prefill_chunk_size {chunk} must equal max_seq_len for this model; leave it out"
        if self.options["attn_impl"] != "eager":
            yield "a text is prefilled as one chunk, which cannot span partitions; use eager"
        if length > (window := min(filter(None, self.config.windows), default=length)):
            yield f"optimum-rbln ignores this model's sliding window; set max_seq_len to {window}"

    def _window_errors(self) -> Iterator[str]:
        chip, chunk = self.chip, self.options["prefill_chunk_size"]
        window = max(filter(None, self.config.windows), default=0)
        if window + chunk > chip.max_window_and_chunk:
            yield (
                f"the sliding window {window} plus prefill_chunk_size {chunk} is past "
                f"{chip.name}'s {chip.max_window_and_chunk}; lower the chunk, or {USE_CPU}"
            )
        if None not in self.config.windows and self.options["use_attention_mask"]:
            advice = USE_CPU if self.image_phase else "leave use_attention_mask out"
            yield f"the NPU needs at least one layer with full attention to take a mask; {advice}"
        if window and self.recipe.logits_to_keep == 0 and self.has_head and not self.image_phase:
            yield "logits_to_keep must be 1 with a sliding window, whose prefill gives one row"

    def _attention_errors(self) -> Iterator[str]:
        chip = self.chip
        length, partition = self.options["max_seq_len"], self.options["kvcache_partition_len"]
        if partition is None:
            if length > chip.max_eager_tokens:
                yield (
                    f"max_seq_len {length} is past {chip.name}'s limit for eager attention; set it "
                    f"to {chip.max_eager_tokens}, or set attn_impl: flash_attn"
                )
            return
        if self.recipe.attn_impl == "eager":
            yield (
                "kvcache_partition_len is for flash attention; drop it, or set "
                "attn_impl: flash_attn"
            )
        step = math.lcm(CHUNK_MULTIPLE, self.options["prefill_chunk_size"])
        allowed = range(round_up(MIN_PARTITION_LEN, step), chip.max_partition_len + 1, step)
        fitting = [size for size in allowed if length % size == 0 and length >= 2 * size]
        nearest = min(fitting, key=lambda size: abs(size - partition), default=None)
        if not MIN_PARTITION_LEN <= partition <= chip.max_partition_len:
            yield (
                f"kvcache_partition_len {partition} is outside {chip.name}'s {MIN_PARTITION_LEN} "
                f"to {chip.max_partition_len}; set it to {nearest or MIN_PARTITION_LEN}"
            )
        if length % partition or length < 2 * partition:
            whole = max(2 * partition, length // partition * partition)
            if nearest:
                change = f"set kvcache_partition_len to {nearest}"
            elif whole <= self.config.max_positions:
                change = f"set max_seq_len to {whole}"
            elif 2 * allowed.start <= self.config.max_positions:
                change = f"set that to {allowed.start}, and max_seq_len to {2 * allowed.start}"
            else:
                change = "set attn_impl: eager, and leave kvcache_partition_len out"
            yield (
                f"max_seq_len {length} must be two or more whole partitions of "
                f"kvcache_partition_len {partition}; {change}"
            )

    def _block_errors(self) -> Iterator[str]:
        options = self.options
        asked, needed = self.recipe.kvcache_block_size, options["kvcache_block_size"]
        if asked not in (None, needed):
            yield (
                f"kvcache_block_size {asked} must be {needed} with {options['attn_impl']} "
                "attention; set that, or move the key under targets.cpu"
            )
        minimum, maximum = min_blocks(options), max_blocks(options)
        if 0 < (blocks := options["kvcache_num_blocks"]) < minimum:
            enough = minimum if minimum == maximum else f"from {minimum} to {maximum}"
            yield f"kvcache_num_blocks {blocks} is too few; use {enough}"
