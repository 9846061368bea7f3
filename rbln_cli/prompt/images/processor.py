from rbln_cli.prompt.images.processors.base import final_size as final_size  # SHIM
