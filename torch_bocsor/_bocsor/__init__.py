"""BoCSoR: the explainers, the five steps of the algorithm, and the backends that run them."""
