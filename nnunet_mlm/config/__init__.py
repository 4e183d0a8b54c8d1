"""The recipe schema, recipe loading, and JSON and YAML parsing."""
