"""Test what split_half and permutation_test share: workers, seeds, data types and validation."""

import random
import threading
import time
import warnings
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from joblib import parallel_config

from torch_bocsor._utils.messages import warn
from torch_bocsor.validation import permutation_test, split_half

Y = torch.arange(40) % 2
X = torch.randn(40, 3000, generator=torch.Generator().manual_seed(0)) + 0.2 * Y[:, None]


@pytest.fixture(
    params=[partial(split_half, n_splits=3), partial(permutation_test, n_permutations=6)],
    ids=["split_half", "permutation_test"],
)
def validate(request):
    return request.param


@pytest.fixture
def explain_network():
    def explain(X, y):
        model = torch.nn.Sequential(torch.nn.Linear(X.shape[1], 8), torch.nn.Linear(8, 2))
        learning_rate = 0.01 * (1 + random.random() + np.random.rand())  # noqa: NPY002
        for _ in range(3):
            torch.nn.functional.cross_entropy(model(X), y).backward()
            for parameter in model.parameters():
                parameter.data -= learning_rate * parameter.grad
        return model[1].weight[1] @ model[0].weight

    return explain


def are_results_equal(first, second):
    return all(map(np.array_equal, vars(first).values(), vars(second).values()))


@pytest.mark.parametrize("backend", ["loky", "threading"])
def test_refits_are_invariant_to_n_jobs(validate, explain_network, backend):
    with parallel_config(backend=backend):
        parallel = validate(explain_network, X, Y, n_jobs=2)
    assert are_results_equal(parallel, validate(explain_network, X, Y))


class TestOnDask:
    """Run on a local cluster, which is shut down after this class."""

    @pytest.fixture(scope="class")
    @classmethod
    def dask_cluster(cls):
        distributed = pytest.importorskip("dask.distributed")
        # With `dashboard_address=None` the scheduler still binds port 8787, which a parallel test
        # process may hold. Port 0 selects a free one.
        with (
            distributed.LocalCluster(
                n_workers=1,
                threads_per_worker=2,
                host="127.0.0.1",
                dashboard_address="127.0.0.1:0",
                scheduler_kwargs={"dashboard": False},
            ) as cluster,
            distributed.Client(cluster) as client,
        ):
            yield client

    def test_refits_on_dask_match_local(self, validate, explain_network, dask_cluster):
        with parallel_config(backend="dask"):
            on_cluster = validate(explain_network, X, Y, n_jobs=-1)
        assert are_results_equal(on_cluster, validate(explain_network, X, Y))

    def test_refits_on_dask_resume(self, validate, explain_network, dask_cluster, tmp_path):
        with parallel_config(backend="dask"):
            run = partial(validate, explain_network, X, Y, n_jobs=-1, checkpoint_directory=tmp_path)
            expected = run()
            removed, *kept = tmp_path.iterdir()
            removed.unlink()
            write_times = [path.stat().st_mtime_ns for path in kept]
            assert are_results_equal(run(), expected)
        assert set(tmp_path.iterdir()) == {removed, *kept}
        assert [path.stat().st_mtime_ns for path in kept] == write_times

    def test_refits_ignore_dask_background_threads(self, validate, dask_cluster):
        def explain(X, y):
            print("this must not reach the pipe")
            time.sleep(0.02)
            return [random.random(), np.random.random(), 0]  # noqa: NPY002

        def start_drawing_thread():
            def draw_numbers():
                for _ in range(5000):
                    random.random(), np.random.random(), time.sleep(0.002)  # noqa: NPY002

            threading.Thread(target=draw_numbers, daemon=True).start()

        dask_cluster.run(start_drawing_thread)
        with parallel_config(backend="dask"):
            on_cluster = validate(explain, X, Y, n_jobs=-1)
        assert are_results_equal(on_cluster, validate(explain, X, Y))


def test_refits_depend_only_on_seed(validate, explain_network):
    first = validate(explain_network, X, Y)
    torch.rand(1)
    with torch.no_grad():
        assert are_results_equal(first, validate(explain_network, X, Y))
    assert not are_results_equal(first, validate(explain_network, X, Y, seed=1))


def test_refits_get_distinct_seeds(validate):
    draws = []

    def explain(X, y):
        draws.append(torch.rand(3))
        return draws[-1]

    validate(explain, X, Y)
    assert len(torch.stack(draws).unique(dim=0)) == len(draws)


def test_refits_restore_state_after_interrupt(validate):
    def get_state():
        numpy_state = np.random.get_state()[1].tolist()  # noqa: NPY002
        return (
            random.getstate(),
            numpy_state,
            torch.get_rng_state().tolist(),
            torch.get_num_threads(),
        )

    def explain(X, y):
        raise KeyboardInterrupt

    before = get_state()
    with pytest.raises(KeyboardInterrupt):
        validate(explain, X, Y)
    assert get_state() == before


@pytest.mark.parametrize(
    ("inputs", "labels"),
    [
        (X, Y),
        (X.bfloat16(), Y.float()[:, None]),
        (X.numpy(), np.array(["a", "b"] * 20)),
        (pd.DataFrame(X.numpy()), pd.Series(Y.numpy())),
        (list(X), Y.tolist()),
        ((X, X.numpy()), Y.bool()),
    ],
)
def test_refits_preserve_input_types(validate, spy, inputs, labels):
    def describe_type(data):
        if isinstance(data, tuple):
            return tuple(map(describe_type, data))
        return type(data), getattr(data, "dtype", None), getattr(data, "shape", ())[1:]

    validate(spy, inputs, labels)
    assert {describe_type(call) for call in spy.calls} == {describe_type((inputs, labels))}


@pytest.mark.parametrize("wrap", [lambda X: X, list], ids=["tensor", "list"])
def test_refits_isolate_in_place_writes(validate, mean_difference, wrap):
    output = torch.empty(X.shape[1])

    def explain_in_place(inputs, y):
        output.copy_(mean_difference(torch.stack(list(inputs)), y))
        inputs[0].zero_(), y.zero_()
        return output

    inputs, labels = X.clone(), Y.clone()
    assert are_results_equal(
        validate(explain_in_place, wrap(inputs), labels), validate(mean_difference, X, Y)
    )
    assert torch.equal(inputs, X) and torch.equal(labels, Y)


def test_refits_ignore_default_device(validate, spy):
    with torch.device("meta"):
        result = validate(spy, X, Y)
    assert all(field.is_cpu for field in vars(result).values() if torch.is_tensor(field))


def test_refits_show_progress_on_request(validate, spy, capsys):
    validate(spy, X, Y)
    assert capsys.readouterr().err == ""
    validate(spy, X, Y, show_progress=True)
    assert "6/6" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"labels": Y[:5]}, ValueError, r"shape \(5,\), but the data has 40"),
        ({"labels": Y * 0}, ValueError, "only the class 0"),
        ({"labels": ["a", "b"] * 20, "task": "regression"}, ValueError, "needs numbers"),
        ({"labels": ["a", "b"] * 19 + [np.nan] * 2}, ValueError, "missing for 2 rows"),
        ({"groups": [None] * 40}, ValueError, "`groups` is missing"),
        ({"groups": [1, 2]}, ValueError, "`groups` has shape"),
        ({"inputs": (X, X[:3])}, ValueError, r"\[40, 3\] rows"),
        ({"inputs": None}, TypeError, "`inputs` must be"),
        ({"explain": torch.nn.Linear(2, 2)}, TypeError, "trains a new model"),
        ({"explain": lambda X, y: None}, TypeError, "NoneType"),
        ({"explain": lambda X, y: (X[0], X[1])}, TypeError, "one map"),
        ({"explain": lambda X, y: X[0] / 0}, ValueError, "NaN or infinite"),
        ({"explain": lambda X, y: X[0, : torch.randint(2, 999, ())]}, ValueError, "shapes"),
    ],
)
def test_refits_reject_invalid_arguments(validate, spy, change, error, message):
    with pytest.raises(error, match=message):
        validate(**{"explain": spy, "inputs": X, "labels": Y} | change)


@pytest.mark.parametrize("count", [0, 2.5])
def test_refits_reject_invalid_counts(validate, spy, count):
    (name,) = validate.keywords
    with pytest.raises(ValueError, match=name):
        validate(spy, X, Y, **{name: count})


def test_refit_error_names_permutation(spy):
    def explain(X, y):
        return 1 / (len(spy.calls) - 4) * spy(X, y)

    with pytest.raises(ZeroDivisionError, match="in permutation 3"):
        permutation_test(explain, X, Y)


def test_refits_report_remaining_time(spy, monkeypatch, capsys):
    monkeypatch.setattr(
        "torch_bocsor.validation._refits.executor.perf_counter", lambda: 10.0 * len(spy.calls)
    )
    permutation_test(spy, X, Y, n_permutations=32)
    assert (
        capsys.readouterr().err
        == "The remaining 30 runs will take about 5 minutes with 1 worker(s).\n"
    )


def test_refits_suppress_only_permutation_warnings(spy):
    def explain(X, y):
        call_index = len(spy.calls)
        warn(f"package {call_index}")
        warnings.warn(f"user {call_index}", stacklevel=1)
        thread = threading.Thread(target=warn, args=[f"other thread {call_index}"])
        thread.start()
        thread.join()
        return spy(X, y)

    with pytest.warns(UserWarning) as records:
        permutation_test(explain, X, Y, n_permutations=1)
        warn("afterwards")
    assert [str(record.message) for record in records] == [
        "package 0", "user 0", "other thread 0", "user 1", "other thread 1", "afterwards"
    ]  # fmt: skip
