"""Words in, features and counted tag scores out; and the networks that read them."""
