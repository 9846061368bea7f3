def schema() -> None:
    """Print the JSON Schema of recipes, for editors."""
    import json

    from rbln_cli.recipe.reference import json_schema

    print(json.dumps(json_schema(), indent=2))
