from rbln_cli.targets.npu.run.loader import link_files, open_runner  # SHIM: the whole file

_mirror = link_files
__all__ = ["_mirror", "open_runner"]
