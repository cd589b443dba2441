"""The members of a product: one file for each kind of grammar. See ``member.py``."""
