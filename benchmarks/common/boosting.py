"""The paper's classifier."""

from catboost import CatBoostClassifier


def create_catboost(**options: float) -> CatBoostClassifier:
    return CatBoostClassifier(verbose=False, allow_writing_files=False, **options)


def create_small_catboost(**options: float) -> CatBoostClassifier:
    """Create a classifier of 100 trees. The default 1,000 are too slow for thousands of edges."""
    return create_catboost(iterations=100, depth=4, border_count=32, **options)
