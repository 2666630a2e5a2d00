"""How outputs are interpreted: as logits, probabilities or regression targets."""

import numpy as np
import pytest
import torch
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import Ridge
from torch import nn
from torch.nn import functional as F

from tests.torch_bocsor import oracle
from tests.torch_bocsor.common import make_problem
from torch_bocsor import BoCSoR, ExpectedBoCSoR, Haufe, compare, from_estimator

MODEL, X, Y = make_problem(n_rows=60, n_features=40, n_classes=3)


def predict_age_and_iq(x):
    return torch.stack([30 + 5 * x[:, 0], 100 + 3 * x[:, 1]], dim=1)


def test_haufe_rejects_regression_targets_as_logits():
    with pytest.raises(ValueError, match='outputs="independent"'):
        Haufe(predict_age_and_iq, X).attribute_global()
    result = Haufe(predict_age_and_iq, X, outputs="independent").attribute_global()
    assert result.correlations.argmax(dim=1).tolist() == [0, 1]
    assert "read as independent quantities" in repr(result)


def test_haufe_accepts_single_class_predictions():
    for result in (
        Haufe(predict_age_and_iq, X, outputs="classes").attribute_global(),
        Haufe(lambda x: (predict_age_and_iq(x) / 20).softmax(1), X).attribute_global(),
    ):
        assert result.rank == 1


def test_logit_within_unit_interval_stays_logit():
    def compute_logit(x):
        return 0.5 + 0.1 * x[:, 0].clamp(-1e3, 1e3)

    assert compute_logit(X).min() > 0 and compute_logit(X).max() < 1
    assert Haufe(compute_logit, X).attribute_global().patterns[0, 0] == pytest.approx(10)
    with pytest.raises(ValueError, match="predicts one class only"):
        BoCSoR(compute_logit, X).attribute_global()
    assert "probabilities" in Haufe(lambda x: x[:, 0].sigmoid(), X).attribute_global().read_as


def test_bocsor_warns_on_few_rows():
    y = (X[:, 0] > 0).long()
    with pytest.warns(UserWarning, match=r"relies on only 2 independent row\(s\) of the 60"):
        BoCSoR(lambda x: x[:, 0], X, y, percentile=0).attribute_global()


def test_bocsor_warns_on_development_data(real_data):
    data = np.load(real_data / "development/connectomes.npz")
    forward = from_estimator(LinearDiscriminantAnalysis().fit(data["X"], data["y"]))
    with pytest.warns(UserWarning, match="relies on only|every score is zero"):
        BoCSoR(forward, data["X"], data["y"]).attribute_global()


@pytest.mark.parametrize("cls", [BoCSoR, ExpectedBoCSoR])
def test_bocsor_warns_on_unpredicted_class(cls):
    class_bias = torch.tensor([0, 0, -100])
    with pytest.warns(UserWarning, match=r"\[0→2, 1→2, 2→0, 2→1\] have no counterfactual"):
        cls(lambda x: MODEL(x) + class_bias, X, Y, percentile=100).attribute_global()


class TestRegression:
    rng = np.random.default_rng(0)
    data = rng.normal(size=(41, 6))
    age = 0.5 + data @ [0.08, -0.05, 0, 0, 0, 0] + 0.01 * rng.normal(size=41)  # within [0, 1]
    ridge = Ridge().fit(data, age)
    network = nn.Linear(6, 1).double()
    network.load_state_dict(
        {"weight": torch.tensor(ridge.coef_[None]), "bias": torch.tensor([ridge.intercept_])}
    )

    @pytest.mark.parametrize("is_wrapped", [False, True])
    def test_continuous_labels_select_regression(self, is_wrapped):
        forward = from_estimator(self.ridge) if is_wrapped else self.network
        predicted = self.ridge.predict(self.data)
        result = ExpectedBoCSoR(forward, self.data, predicted).attribute_global()
        assert result.median == pytest.approx(np.sort(predicted)[19:21].mean())
        assert "thresholds around the median" in repr(result)
        expected = oracle.explain_regressor(self.ridge.predict, self.data, result.median, "matched")
        np.testing.assert_allclose(result.counts, expected[1], atol=1e-7)

    @pytest.mark.parametrize("cls", [BoCSoR, ExpectedBoCSoR])
    def test_rows_on_wrong_side_of_median_are_dropped(self, cls):
        age, mistaken = self.age.copy(), [self.age.argmin(), self.age.argmax()]
        age[mistaken] = age[mistaken[::-1]]
        result = cls(self.network, self.data, age, percentile=100).attribute_global()
        assert len(result.boundary_indices) > 30
        assert not np.isin(mistaken, result.boundary_indices).any()

    def test_task_is_required_without_labels(self):
        with pytest.raises(ValueError, match='task="regression"'):
            ExpectedBoCSoR(self.network, self.data).attribute_global()
        result = ExpectedBoCSoR(self.network, self.data, task="regression").attribute_global()
        assert result.importance.argsort(descending=True)[:2].tolist() == [0, 1]

    def test_haufe_uses_raw_predictions(self):
        result = Haufe(from_estimator(self.ridge), self.data).attribute_global()
        slopes = np.polyfit(self.ridge.predict(self.data), self.data, 1)[0]
        np.testing.assert_allclose(result.patterns[0], slopes)

    def test_compare_weights_by_centered_labels(self):
        result = compare(self.network, self.data, self.age, ["integrated_gradients", "haufe"])
        standardized = (self.age - self.age.mean()) / self.age.std()
        expected = self.ridge.coef_ * (standardized @ (self.data - self.data.mean(axis=0))) / 41
        np.testing.assert_allclose(result.importance["integrated_gradients"], abs(expected), 1e-5)
        assert result.statistic["haufe"][0] > 3 and result.statistic["haufe"][1] < -2

    def test_bocsor_rejects_multiple_targets(self):
        with pytest.raises(ValueError, match="predicts 2 regression targets"):
            BoCSoR(predict_age_and_iq, X, task="regression").attribute_global()

    def test_many_classes_remain_classification(self):
        y = torch.arange(250) % 25
        result = ExpectedBoCSoR(lambda x: x, F.one_hot(y).double(), y).attribute_global(3, 7)
        assert result.median is None and result.importance.nonzero().flatten().tolist() == [3, 7]


class TestSingleOutput:
    _, data, labels = make_problem(n_rows=200, n_features=6)
    weights = torch.linalg.lstsq(F.pad(data, (0, 1), value=1), labels.double()).solution

    def predict_labels(self, x):
        return x @ self.weights[:-1] + self.weights[-1]

    @pytest.mark.parametrize("cls", [BoCSoR, ExpectedBoCSoR])
    def test_least_squares_estimate_of_labels_is_cut_at_half(self, cls):
        actual, expected = (
            cls(forward, self.data, self.labels, percentile=100).attribute_global()
            for forward in (self.predict_labels, lambda x: self.predict_labels(x) - 0.5)
        )
        assert actual.boundary_indices.tolist() == expected.boundary_indices.tolist()
        torch.testing.assert_close(actual.counts, expected.counts)

    @pytest.mark.parametrize("scale", [0.3, 2, 10])
    def test_shifted_logit_is_cut_at_zero(self, scale):
        def compute_logit(x):
            return scale * (self.predict_labels(x) - 0.4)

        explainer = BoCSoR(compute_logit, self.data, self.labels, percentile=100)
        is_correct = (compute_logit(self.data) > 0) == self.labels
        actual = explainer.attribute_global().boundary_indices.sort().values
        assert actual.tolist() == is_correct.nonzero().flatten().tolist()
