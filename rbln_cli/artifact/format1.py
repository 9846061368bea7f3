"""All that is known of format version 1, the format of release 0.1.0.

A key that a format 1 manifest lacks takes its field's default, which must mean what 0.1.0 did.
"""

from rbln_cli.artifact.manifest import FORMAT_VERSION, Embedding, Manifest


def needed_version(manifest: Manifest) -> int:
    """1, unless the manifest uses what 0.1.0 would ignore, and so answer wrongly."""
    embedding = manifest.embedding or Embedding()
    uses_newer_keys = (
        embedding.messages
        or embedding.dimensions
        or embedding.pooling == "weighted_mean"
        or not embedding.include_prompt
        or any(adapter.has_chat_format for adapter in manifest.adapters.values())
    )
    return FORMAT_VERSION if uses_newer_keys else 1


def has_generation_in_model_config(manifest: Manifest) -> bool:
    """For a checkpoint with no generation_config.json, 0.1.0 left the settings in config.json."""
    return bool(manifest.source.files) and "generation_config.json" not in manifest.source.files
