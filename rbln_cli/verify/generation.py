"""transformers' `generate`, with the checkpoint's own generation config under the recipe's keys."""

from functools import cached_property
from typing import Any, NamedTuple

import torch
import transformers

from rbln_cli.engine.job import Floats
from rbln_cli.sampling import SEARCH_KEYS
from rbln_cli.verify.errors import reference_errors
from rbln_cli.verify.reference import Reference

# A recipe may set these, and transformers has nothing like them.
UNBIASED: dict[str, Any] = {"presence_penalty": 0, "frequency_penalty": 0, "logit_bias": {}}
_SAMPLING_KEYS = ("temperature", "top_k", "top_p", "min_p")
_generation_errors = reference_errors("transformers cannot generate")  # as a decorator


class Decoding(NamedTuple):
    """What `generate` would do with each step's logits."""

    config: Any
    processors: Any
    criteria: Any

    @_generation_errors
    @torch.inference_mode()
    def scores(self, ids: list[int], logits: Floats) -> Floats:
        return self.processors(torch.tensor([ids]), torch.tensor(logits[None]))[0].numpy()

    @_generation_errors
    def stops(self, ids: list[int]) -> bool:
        return bool(self.criteria(torch.tensor([ids]), None)[0])


class HfGenerator:
    def __init__(self, reference: Reference, has_tokenizer: bool) -> None:
        self.model = reference.text_generator
        self.tokenizer: Any = reference.tokenizer if has_tokenizer else None
        self._settings = reference.recipe.get("generation", {})
        stored = self.model.generation_config
        # Either token ends a reply: a fine-tune often changes only its tokenizer's.
        end_ids = _as_list(stored.eos_token_id)
        if has_tokenizer and not reference.config.is_encoder_decoder:
            for tokenizer in (reference.base_tokenizer, reference.tokenizer):
                end_ids += _as_list(tokenizer.eos_token_id)
        size = reference.config.get_text_config().vocab_size
        self.end_ids: list[int] = [id for id in dict.fromkeys(end_ids) if 0 <= id < size]
        stops = _as_list(self._settings.get("stop")) + _as_list(stored.stop_strings)
        self.stop_strings: list[str] = stops if has_tokenizer else []

    @cached_property
    def _options(self) -> dict[str, Any]:
        keys = (*_SAMPLING_KEYS, *SEARCH_KEYS, "max_new_tokens", "repetition_penalty")
        options = {key: self._settings[key] for key in keys if key in self._settings}
        if options.keys() & set(_SAMPLING_KEYS):
            options["do_sample"] = options.get("temperature") != 0
        options |= {"eos_token_id": self.end_ids or None, "num_return_sequences": 1}
        options |= {"max_time": None, "cache_implementation": None, "stop_strings": None}
        if self.stop_strings:  # `generate` does not hand its tokenizer to a custom loop
            criterion = transformers.StopStringCriteria(self.tokenizer, self.stop_strings)
            options["stopping_criteria"] = transformers.StoppingCriteriaList([criterion])
        return options

    @_generation_errors
    @torch.inference_mode()
    def generate(self, ids: list[int], **options: Any) -> Any:
        input_ids = torch.tensor([ids])
        options = self._options | {"return_dict_in_generate": True} | options
        return self.model.generate(input_ids, attention_mask=torch.ones_like(input_ids), **options)

    def decoding(self, ids: list[int], **options: Any) -> Decoding:
        """Lets `generate` prepare for this prompt, and takes over in place of its loop."""

        def loop(
            model: Any,
            input_ids: Any,
            logits_processor: Any,
            stopping_criteria: Any,
            generation_config: Any,
            **model_kwargs: Any,
        ) -> Decoding:
            return Decoding(generation_config, logits_processor, stopping_criteria)

        return self.generate(ids, custom_generate=loop, num_beams=1, **options)


def _as_list(value: Any) -> list[Any]:
    if isinstance(value, list | tuple):
        return list(value)
    return [] if value is None else [value]
