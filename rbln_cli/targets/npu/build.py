from rbln_cli.targets.npu.compile import BACKEND as BACKEND  # SHIM: the whole file
