"""Chooses the kernels' instruction set, and checks it against the plain kernels before it is used.

A processor, a hypervisor or a compiler can get a rare instruction wrong, and a model would then
give fluent nonsense.
"""

import math
import os
from typing import NamedTuple

from rbln_cli.errors import RblnError, listing
from rbln_cli.targets.cpu import _native

# Of the outputs' size. Instruction sets round their inputs differently, by less than 0.02, and one
# wrong product in a group of 64 makes 0.12.
TOLERANCE = 0.04


class Choice(NamedTuple):
    name: str
    warnings: list[str]  # one for each faster set that failed its check


def choose_isa() -> Choice:
    supported = _native.supported_isas()
    if forced := os.environ.get("RBLN_CPU_ISA"):
        if forced not in supported:
            raise RblnError(
                f"RBLN_CPU_ISA is '{forced}', and this CPU runs: {', '.join(supported)}"
            )
        if fault := find_fault(forced):
            raise RblnError(f"{fault}; unset RBLN_CPU_ISA to use the next best")
        return Choice(forced, [])
    faults = []
    for name in supported:  # the last is "plain", which agrees with itself
        if not (fault := find_fault(name)):
            break
        faults.append(fault)
    return Choice(name, [f"Warning: {fault}; using {name}, which is slower" for fault in faults])


def find_fault(isa: str) -> str | None:
    probes = zip(_native.probe_kernels(isa), _native.probe_kernels("plain"), strict=True)
    wrong = [
        name
        for (name, found), (_, expected) in probes
        if not math.dist(found, expected) <= TOLERANCE * math.hypot(*expected)
    ]
    return f"the {isa} kernels give wrong {listing(wrong)} results on this CPU" if wrong else None
