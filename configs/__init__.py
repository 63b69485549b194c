"""The typed schema, recipes and cluster examples."""
