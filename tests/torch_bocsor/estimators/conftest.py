import pytest

from torch_bocsor._estimators import black_box, converters


@pytest.fixture(autouse=True)
def strict_verification(monkeypatch, request):
    """Fail on an incorrect conversion, which the slower black-box fallback would otherwise hide."""

    def make_strict(verify):
        def assert_verified(converted, estimator, *args):
            assert verify(converted, estimator, *args), f"{estimator} is converted incorrectly"
            return True

        return assert_verified

    def convert_without_fallback(estimator):
        converter = converters._get_converter(estimator)
        return converter.convert_model(estimator, converters.convert_estimator)

    # A `RadiusNeighborsClassifier` rejects the rows of the check, as they have no neighbours.
    if not any(name in request.node.name for name in ("falls_back", "RadiusNeighbors")):
        monkeypatch.setattr(converters, "_try_conversion", convert_without_fallback)
        for name in "verify_model", "verify_transformer":
            monkeypatch.setattr(black_box, name, make_strict(getattr(black_box, name)))
