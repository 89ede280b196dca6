"""The typed schema, and the YAML files of recipes, styles and clusters."""
