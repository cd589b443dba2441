"""A page that shows what the latent vectors of a grammar learnt."""
