"""Symbols and rules, and the plain grammar that a treebank gives."""
