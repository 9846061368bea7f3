from rbln_cli.prompt.images.processors import IMAGE_PROCESSORS as IMAGE_PROCESSORS  # SHIM
from rbln_cli.prompt.images.processors import control_tokens as control_tokens  # SHIM
from rbln_cli.prompt.images.processors import resolve_options as resolve_options  # SHIM
from rbln_cli.prompt.images.processors.base import ImageProcessor as ImageProcessor  # SHIM
