"""From a recipe to an NPU artifact: `plan` needs no SDK, and `write` calls optimum-rbln."""

from rbln_cli.compiler.plan import Backend
from rbln_cli.targets.npu.compile.plan import plan_artifact
from rbln_cli.targets.npu.compile.write import check_sdk, write_artifact

BACKEND = Backend(plan=plan_artifact, check_tools=check_sdk, write=write_artifact)
