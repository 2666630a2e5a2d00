import numpy as np


def find_significant(test):
    """Return the indices of the features with a family-wise p-value of at most 0.05."""
    return np.flatnonzero(test.p_fwe <= 0.05).tolist()
