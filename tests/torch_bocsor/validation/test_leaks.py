"""State that one refit trains never reaches another: noise scores at chance, or is refused."""

from copy import deepcopy
from functools import cache, partial
from types import SimpleNamespace

import cloudpickle
import numpy as np
import pytest
import torch
from sklearn.base import clone
from sklearn.ensemble import RandomForestClassifier
from sklearn.feature_selection import SelectKBest
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression, SGDClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeClassifier
from torch import nn

from tests.torch_bocsor.common import train_model
from torch_bocsor import Haufe, cross_explain, from_estimator, permutation_test, split_half
from torch_bocsor.validation._refits.leaks import call_without_leaks
from torch_bocsor.validation._refits.references import find_reachable_objects

pytestmark = pytest.mark.filterwarnings("ignore:The held-out|The model's probabilities")

N_FEATURES = 100
LEAK_MESSAGE = "shared by all refits|not trained by this call|already trained its|identical models"
Y = torch.arange(80) % 2

train = partial(train_model, epochs=15)


def make_noise(seed=0):
    torch.manual_seed(seed)
    return torch.randn(len(Y), N_FEATURES)


def make_backbone(*layers):
    return nn.Sequential(nn.Linear(N_FEATURES, 16), *layers, nn.ReLU())


def make_network():
    return nn.Sequential(make_backbone(), nn.Linear(16, 2))


def train_new_head(backbone, X, y):
    return train(nn.Sequential(backbone, nn.Linear(16, 2)), X, y)


def make_skorch_net(module, **options):
    skorch = pytest.importorskip("skorch")
    options |= {"max_epochs": 5, "lr": 0.5, "train_split": None, "verbose": 0}
    return skorch.NeuralNetClassifier(module, criterion=nn.CrossEntropyLoss, **options)


def refit_estimator(estimator, X, y):
    return estimator.fit(X.numpy(), y.numpy())


def share_in_closure(X):
    network = make_network()

    def fit(X, y):
        train(network, X, y)
        return lambda x: network(x)

    return fit


def share_in_globals(X):
    namespace = {"network": make_network(), "train": train}
    exec(
        "def helper(X, y): return train(network, X, y)\ndef fit(X, y): return helper(X, y)",
        namespace,
    )
    return namespace["fit"]


def share_in_class(X):
    class Trainer:
        parts = SimpleNamespace(by_name={"backbone": make_backbone()})

        def fit(self, X, y):
            return train_new_head(self.parts.by_name["backbone"], X, y)

    return Trainer().fit


def share_in_cache(X):
    load_backbone = cache(make_backbone)
    return lambda X, y: train_new_head(load_backbone(), X, y)


def reload_aliased_state(X):
    network = make_network()
    initial_state = network.state_dict()  # views of the weights, not copies

    def fit(X, y):
        network.load_state_dict(initial_state)
        return train(network, X, y)

    return fit


def assign_shared_state(X):
    checkpoint = make_network().state_dict()

    def fit(X, y):
        network = make_network()
        network.load_state_dict(checkpoint, assign=True)
        return train(network, X, y)

    return fit


def reset_head_only(X):
    network = make_network()

    def fit(X, y):
        network[1].reset_parameters()
        return train(network, X, y)

    return fit


def share_optimizer(X, reloads=False):
    network = make_network()
    optimizer = torch.optim.Adam(network.parameters(), lr=0.02)
    weights, optimizer_state = deepcopy((network.state_dict(), optimizer.state_dict()))

    def fit(X, y):
        network.load_state_dict(weights)
        if reloads:
            optimizer.load_state_dict(optimizer_state)
        for _ in range(10):
            optimizer.zero_grad()
            nn.functional.cross_entropy(network(X), y).backward()
            optimizer.step()
        return network

    return fit


def share_bare_tensor(X):
    weight = torch.zeros(N_FEATURES, 2, requires_grad=True)

    def fit(X, y):
        weight.data -= torch.autograd.grad(nn.functional.cross_entropy(X @ weight, y), weight)[0]
        final_weight = weight.detach().clone()
        return lambda x: x @ final_weight

    return fit


def share_numpy_weights(X):
    weight = np.zeros(N_FEATURES, np.float32)

    def fit(X, y):
        weight[:] += (2 * y.numpy() - 1) @ X.numpy() / len(y)
        return lambda x: x @ torch.from_numpy(weight)

    return fit


def share_scaler(X, is_incremental):
    scaler = StandardScaler()
    if is_incremental:
        return lambda X, y: make_pipeline(scaler.partial_fit(X), LogisticRegression().fit(X, y))
    return lambda X, y: make_pipeline(scaler, LogisticRegression()).fit(X.numpy(), y.numpy())


def select_features_once(X):
    selector = SelectKBest(k=5)

    def fit(X, y):
        X, y = X.numpy(), y.numpy()
        if not hasattr(selector, "scores_"):
            selector.fit(X, y)
        return make_pipeline(selector, LogisticRegression().fit(selector.transform(X), y))

    return fit


def share_early_stopping(X):
    best = {"loss": np.inf}

    def fit(X, y):
        network = train(make_network(), X, y)
        loss = nn.functional.cross_entropy(network(X), y).item()
        if loss < best["loss"] - 0.5:
            best.update(loss=loss, weights=deepcopy(network.state_dict()))
        network.load_state_dict(best["weights"])
        return network

    return fit


def return_constant(model, X, y):
    return model


LEAKY_FITS = {
    "backbone": lambda X: partial(train_new_head, make_backbone()),
    "same module": lambda X: partial(train, make_network()),
    "closure": share_in_closure,
    "global of a helper": share_in_globals,
    "class attribute": share_in_class,
    "cached loader": share_in_cache,
    "aliased state_dict": reload_aliased_state,
    "assigned state_dict": assign_shared_state,
    "partial reset": reset_head_only,
    "optimizer": share_optimizer,
    "bare tensor": share_bare_tensor,
    "NumPy weights": share_numpy_weights,
    "BatchNorm statistics": lambda X: partial(
        train_new_head, make_backbone(nn.BatchNorm1d(16)).requires_grad_(False)
    ),
    "incremental scaler": partial(share_scaler, is_incremental=True),
    "selector of the first fold": select_features_once,
    "early-stopping checkpoint": share_early_stopping,
    "saved model": lambda X: partial(
        lambda saved, X, y: cloudpickle.loads(saved),
        cloudpickle.dumps(RandomForestClassifier(20).fit(X, Y)),
    ),
    "partial_fit": lambda X: partial(
        lambda model, X, y: model.partial_fit(X, y, classes=[0, 1]), SGDClassifier()
    ),
    "warm_start": lambda X: partial(refit_estimator, RandomForestClassifier(5, warm_start=True)),
    "skorch over an instance": lambda X: partial(refit_estimator, make_skorch_net(make_network())),
    "skorch warm_start": lambda X: partial(
        refit_estimator, make_skorch_net(make_network, warm_start=True)
    ),
    "fitted skorch": lambda X: make_skorch_net(make_network()).fit(X, Y),
    "fitted skorch in a pipeline": lambda X: make_pipeline(
        StandardScaler(), make_skorch_net(make_network()).fit(X, Y)
    ),
    "fitted estimator": lambda X: partial(return_constant, LogisticRegression().fit(X, Y)),
    "fitted estimator, wrapped": lambda X: partial(
        lambda model, X, y: from_estimator(model), LogisticRegression().fit(X, Y)
    ),
    "FrozenEstimator": lambda X: FrozenEstimator(LogisticRegression().fit(X, Y)),
    "trained module, wrapped": lambda X: partial(
        lambda model, X, y: nn.Sequential(model, nn.Softmax(1)), train(make_network(), X, Y)
    ),
}


def reload_checkpoint(X):
    backbone = make_backbone(nn.BatchNorm1d(16))
    checkpoint = deepcopy(backbone.state_dict())

    def fit(X, y):
        backbone.load_state_dict(checkpoint)
        return train_new_head(backbone.train(), X, y)

    return fit


def reset_parameters(X):
    network = make_network()

    def fit(X, y):
        network[0][0].reset_parameters(), network[1].reset_parameters()
        return train(network, X, y)

    return fit


def replace_head(X):
    network = make_network().requires_grad_(False)

    def fit(X, y):
        network[1] = nn.Linear(16, 2)
        return train(network, X, y)

    return fit


def rebind_variable(X):
    network = None

    def fit(X, y):
        nonlocal network
        network = train(make_network(), X, y)
        return lambda x: network(x)

    return fit


def solve_head(X):
    backbone = make_backbone().requires_grad_(False)

    def fit(X, y):
        weight = torch.linalg.pinv(backbone(X)) @ (2.0 * y - 1)
        return lambda x: backbone(x) @ weight

    return fit


def log_models(X):
    models, last_loss = [], torch.zeros(())

    def fit(X, y):
        models.append(train(make_network(), X, y))
        last_loss.copy_(nn.functional.cross_entropy(models[-1](X), y).detach())
        return models[-1]

    return fit


SOUND_FITS = {
    "frozen backbone": lambda X: partial(
        train_new_head, make_backbone(nn.BatchNorm1d(16)).requires_grad_(False).eval()
    ),
    "deep copy": lambda X: partial(
        lambda network, X, y: train(deepcopy(network), X, y), make_network()
    ),
    "reloaded checkpoint": reload_checkpoint,
    "reloaded optimizer": partial(share_optimizer, reloads=True),
    "reset_parameters": reset_parameters,
    "replaced head": replace_head,
    "rebound variable": rebind_variable,
    "closed-form head": solve_head,
    "log": log_models,
    "refitted scaler": partial(share_scaler, is_incremental=False),
    "refitted estimator": lambda X: partial(refit_estimator, LogisticRegression().fit(X, Y)),
    "cloned warm_start": lambda X: partial(
        lambda model, X, y: clone(model).fit(X, y), LogisticRegression(warm_start=True).fit(X, Y)
    ),
    "fitted template": lambda X: RandomForestClassifier(5, warm_start=True).fit(X, Y),
    "skorch over a class": lambda X: partial(refit_estimator, make_skorch_net(make_network)),
    "unfitted skorch": lambda X: make_skorch_net(make_network()),
}


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("name", LEAKY_FITS | SOUND_FITS)
def test_noise_scores_at_chance_or_is_refused(name, seed):
    X = make_noise(seed)
    run = partial(cross_explain, inputs=X, labels=Y, methods="haufe", cv=4, seed=seed)
    if name in LEAKY_FITS:
        with pytest.raises(ValueError, match=LEAK_MESSAGE):
            run(LEAKY_FITS[name](X))
    else:
        assert run(SOUND_FITS[name](X)).scores.mean() < 0.7  # 3.5 standard errors above chance


def test_leak_is_refused_in_workers():
    X = make_noise()
    with pytest.raises(ValueError, match=LEAK_MESSAGE):
        cross_explain(share_in_globals(X), X, Y, "haufe", cv=2, n_jobs=2)


@pytest.mark.parametrize("name", ["closure", "optimizer", "warm_start", "fitted estimator"])
def test_leak_is_refused_in_first_call_of_pickled_copy(name):
    X = make_noise()
    fit = cloudpickle.loads(cloudpickle.dumps(LEAKY_FITS[name](X)))
    with pytest.raises(ValueError, match=f"({LEAK_MESSAGE})(.|\n)*in fold 0"):
        cross_explain(fit, X, Y, "haufe", cv=2)


def test_leak_error_names_variable_and_remedy():
    X = make_noise()
    with pytest.raises(ValueError, match=r"Linear in `network` is shared.*`weight`.*deepcopy"):
        cross_explain(share_in_closure(X), X, Y)
    with pytest.raises(ValueError, match=r"BatchNorm1d.*needs `eval\(\)`"):
        cross_explain(LEAKY_FITS["BatchNorm statistics"](X), X, Y)


@pytest.mark.parametrize("name", ["backbone", "assigned state_dict", "cached loader", "optimizer"])
@pytest.mark.parametrize("validate", [split_half, partial(permutation_test, n_permutations=3)])
def test_leak_in_explain_is_refused(validate, name):
    X = make_noise()
    fit = LEAKY_FITS[name](X)
    with pytest.raises(ValueError, match=LEAK_MESSAGE):
        validate(lambda X, y: Haufe(fit(X, y), X).attribute_global().statistic, X, Y)


def test_equal_models_are_accepted_where_training_explains_them():
    X = make_noise()
    halves = [(np.arange(40), np.arange(40, 80)), (np.arange(40, 80), np.arange(40))]
    scores = cross_explain(LogisticRegression(), X, Y, "haufe", cv=halves * 2).scores
    assert scores[0] == scores[2]
    X[:, 0] = Y
    stump = DecisionTreeClassifier(random_state=0)
    assert cross_explain(stump, X, Y, "haufe", cv=halves).scores.min() == 1


def test_leak_in_method_is_refused():
    X, surrogate = make_noise(), make_network()
    methods = {"surrogate": lambda model, X, y: Haufe(train(surrogate, X, y), X)}
    with pytest.raises(ValueError, match="in `surrogate` is shared"):
        cross_explain(LogisticRegression(), X, Y, methods)


@pytest.mark.parametrize(
    "name", [name for name in SOUND_FITS if name not in ("fitted template", "unfitted skorch")]
)
def test_later_refit_leaves_earlier_model_unchanged(name):
    X = make_noise()
    fit = partial(lambda fit, y: fit(X, y), SOUND_FITS[name](X))
    model = call_without_leaks(fit, Y)
    predict = model if callable(model) else lambda X: model.predict_proba(X.numpy())
    expected = torch.as_tensor(predict(X))
    X *= 2
    call_without_leaks(fit, 1 - Y)
    assert torch.equal(torch.as_tensor(predict(X / 2)), expected)


def test_find_reachable_objects_reaches_attributes_through_their_dict():
    selector = SelectKBest()
    selector.scores_ = scores = np.ones(3)
    nodes = find_reachable_objects(selector)
    assert id(vars(selector)) in nodes[id(selector)].referent_ids
    assert id(scores) not in nodes[id(selector)].referent_ids
    assert id(scores) in nodes[id(vars(selector))].referent_ids
