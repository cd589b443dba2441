"""The native route: only a span's own tokens and the special tokens, as packed rows."""
