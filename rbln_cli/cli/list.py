from rbln_cli.cli.common import options
from rbln_cli.cli.common.terminal import print_json, print_note, print_table
from rbln_cli.units import format_bytes


def list(json: options.Json = False) -> None:
    """List the recipes that are here or shipped, and the artifacts that are compiled here."""
    from rbln_cli import inventory

    recipes, artifacts = inventory.recipes(), inventory.artifacts()
    if json:
        print_json({"recipes": recipes, "artifacts": artifacts})
        return
    print_table([(recipe["name"], recipe["model"]) for recipe in recipes], ("Recipe", "Model"))
    if not artifacts:
        print_note("Nothing has been compiled here; start with `rbln compile smolvlm.yaml`")
        return
    print()
    rows = [
        (
            found["artifact"],
            found.get("model") or found.get("error") or "",
            *(found.get(key, "") for key in ("task", "target", "weights")),
            format_bytes(found["size_bytes"]),
        )
        for found in artifacts
    ]
    print_table(rows, ("Artifact", "Model", "Task", "Target", "Weights", "Size"), right=1)
