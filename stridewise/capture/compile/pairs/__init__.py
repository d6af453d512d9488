"""Complex arithmetic as pairs of reals, so that no pass and no back end knows of it."""
