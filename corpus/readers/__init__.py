"""Parsers for caption files."""
