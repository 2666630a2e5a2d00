"""Reproduce the experiments of Alfeo et al. 2023, doi:10.1016/j.cmpb.2023.107550."""
