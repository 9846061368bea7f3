"""These fail when an installed library acts on a key that we have not classed."""

import dataclasses
import inspect
import re
import typing
from pathlib import Path

import peft
import pytest
import transformers as tf

from rbln_cli.checkpoint import model_config, processor_config, sentence_transformers
from rbln_cli.checkpoint import peft as our_peft
from rbln_cli.engine import generation_config
from rbln_cli.models import FAMILIES
from rbln_cli.prompt.images.processors import IMAGE_PROCESSORS

MODEL_TYPES = {family.model_type for family in FAMILIES}
MODEL_TYPES |= {
    "ministral",
    "idefics3_vision",
    "blip_2_qformer",
    "blip_2_vision_model",
    "paligemma",
}
# The code that every model goes through.
SHARED = ["masking_utils", "modeling_utils", "modeling_rope_utils", "modeling_layers"]
SHARED += ["cache_utils", "utils/generic", "generation/utils", "models/auto/auto_factory"]
SHARED += ["models/auto/tokenization_auto", "models/auto/configuration_auto"]


def source_of(module):
    return (Path(tf.__file__).parent / f"{module}.py").read_text()


def optional_keys(source):
    """Those that the code looks for in a config, whether or not its class declares them."""
    found = re.findall(
        r'[gh][ea][ts]attr\(\s*(?:\w+\.)*(?:text_|layer_|decoder_)?config, "(\w+)"', source
    )
    return {*found, *re.findall(r'"(\w+)" in config_dict(?!\[)', source)}


def assert_classified(theirs, ours):
    assert theirs and sorted(set(theirs) - set(ours)) == []


@pytest.mark.parametrize("model_type", sorted(MODEL_TYPES))
def test_a_family_s_config(model_type):
    kind = tf.CONFIG_MAPPING[model_type]
    code = source_of(
        kind.__module__.partition(".")[2].replace(".", "/").replace("configuration", "modeling")
    )
    declared = {field.name for field in dataclasses.fields(kind)} | kind.attribute_map.keys()
    assert_classified(declared | optional_keys(code), model_config.KNOWN)


def test_the_keys_that_every_model_obeys():
    theirs = set().union(*(optional_keys(source_of(module)) for module in SHARED))
    theirs |= optional_keys(source_of("configuration_utils"))
    base = inspect.getsource(tf.PreTrainedConfig.__post_init__)
    theirs |= set(re.findall(r'kwargs\.(?:pop|get)\("(\w+)"', base))
    assert {"is_causal", "transformers_weights", "configuration_files"} <= theirs
    assert_classified(theirs, model_config.KNOWN)


def test_generation():
    assert_classified(tf.GenerationConfig().to_dict(), generation_config.KNOWN)


def test_the_tokenizer():
    code = inspect.getsource(tf.PreTrainedTokenizerBase.__init__)
    assert_classified(
        re.findall(r'kwargs\.pop\(\s*"(\w+)"', code), processor_config.TOKENIZER_KNOWN
    )


def test_the_processors():
    plain = dict.fromkeys(processor_config.PLAIN, "clip")
    own = {kinds[0]: name for name, kinds in processor_config.SPECIALIZED.items()}
    for kind, image_processor in (plain | own).items():
        theirs = getattr(tf, f"{kind}ImageProcessorPil").valid_kwargs.__annotations__
        assert_classified(
            theirs,
            processor_config.IMAGE_KNOWN | set(IMAGE_PROCESSORS[image_processor].__struct_fields__),
        )
    for kind in (
        "Gemma3",
        "Idefics3",
        "LlavaNext",
        "Blip2",
        "ColPali",
        "CLIP",
        "Qwen3VL",
        "Gemma4",
    ):
        theirs = inspect.signature(getattr(tf, f"{kind}Processor")).parameters
        assert_classified(theirs, processor_config.PROCESSOR_KNOWN | {"tokenizer", "kwargs"})


def test_peft():
    fields = {field.name: field.type for field in dataclasses.fields(peft.LoraConfig)}
    assert_classified(fields, our_peft.KNOWN)
    hint = eval(fields["init_lora_weights"], {"Literal": typing.Literal})
    starts = {start.split("_niter")[0] for start in typing.get_args(typing.get_args(hint)[1])}
    assert starts - set(our_peft.SUPPORTED_INITS) == {"olora", "pissa", "corda", "astra", "loftq"}


def test_sentence_transformers():
    from sentence_transformers.sentence_transformer import modules

    for step in ("Transformer", "Pooling", "Dense", "Normalize"):
        theirs = inspect.signature(getattr(modules, step)).parameters.keys() - {
            "model_name_or_path"
        }
        assert_classified(
            theirs, {*sentence_transformers.KNOWN[step], *sentence_transformers.UNSUPPORTED}
        )
