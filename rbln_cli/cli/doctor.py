import textwrap

from rbln_cli.cli.common import options
from rbln_cli.cli.common.terminal import escape_controls, print_json, styled


def doctor(json: options.Json = False) -> None:
    """Show each target's state on this machine, and what is missing."""
    from rbln_cli import targets
    from rbln_cli.targets.diagnosis import diagnose

    states = diagnose()
    if json:
        print_json({"auto": targets.automatic(), "targets": states})
        return
    for name, state in states.items():
        verdict = styled("ready", "green") if state["ready"] else styled("not ready", "red")
        print(styled(name, "bold"), verdict)
        for key, value in state.items():
            if key not in ("ready", "missing"):
                shown = ", ".join(value) if isinstance(value, list) else value
                print(escape_controls(f"  {key.replace('_', ' '):16}{shown or 'none'}"))
        for line in state["missing"]:
            print(textwrap.indent(escape_controls(line), "  "))
        print()
    print(f"target: auto means {targets.automatic()} here")
