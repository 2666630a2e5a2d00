"""MLPs on simulated data: the paper-size job, and other shapes and sizes."""

from collections.abc import Callable, Iterator

from torch import Tensor, nn

import neuro
from benchmarks.common import simulated
from benchmarks.common.mlp import train_paper_mlp, train_unscaled_mlp
from benchmarks.common.timing import measure_median_seconds
from benchmarks.speed import baselines
from benchmarks.speed.rows import (
    FLOOR,
    IG,
    Row,
    check_agreement,
    measure_against_floor,
    measure_row,
)
from torch_bocsor import BoCSoR, ExpectedBoCSoR, Haufe

CAPTUM = "Captum"
LINEAR_SCALING = "15 runs on a tenth of the rows"


def check_dense_agrees(model: Callable, X: Tensor, y: Tensor, **options: Tensor | None) -> None:
    """Compare the default path with the dense path on the nearest boundary row."""
    results = [
        ExpectedBoCSoR(model, X, y, percentile=0, method=method).attribute_global(0, 1, **options)
        for method in ("exact", "dense")
    ]
    check_agreement(results[0].importance, results[1].importance)


def time_paper_size(device: str) -> Iterator[Row]:
    X, y = simulated.simulate_connectomes(device)
    model = train_paper_mlp(device)
    floor = baselines.time_bare_model(model, X) * X.shape[1]
    kept = BoCSoR(model, X, y, percentile=20).attribute_global(0, 1, keep_rows=True)
    most_crossings = kept.scores.sum(dim=1).argmax()
    captum, crossed = baselines.time_feature_ablation(
        model, X[kept.boundary_indices[most_crossings]], kept.counterfactuals[most_crossings], 1
    )
    check_agreement(
        crossed, kept.scores[most_crossings], 0.98
    )  # a few swaps end within rounding of the boundary
    check_dense_agrees(model, X, y)

    def time_explainer(job: str, explain: Callable, targets: dict[str, float]) -> Row:
        row, result = measure_against_floor(job, lambda: explain().attribute_global(), floor)
        row.baselines[CAPTUM], row.targets = captum * result.n_counterfactuals, targets
        return row

    for cls in BoCSoR, ExpectedBoCSoR:
        yield time_explainer(
            f"Paper-size job, {cls.__name__}",
            lambda cls=cls: cls(model, X, y, percentile=20),
            {FLOOR: 400},
        )
    row = time_explainer("Paper-size job, all rows", lambda: ExpectedBoCSoR(model, X, y), {})
    row.baselines[IG] = baselines.time_integrated_gradients(model, X) * len(X)
    row.targets = {IG: 2} if X.is_cuda else {}
    yield row
    yield time_explainer(
        'Paper-size job, `method="exact"`',
        lambda: ExpectedBoCSoR(model, X, y, method="exact"),
        {FLOOR: 400},
    )
    yield time_explainer(
        "Paper-size job, dense path",
        lambda: ExpectedBoCSoR(model, X, y, percentile=10 if X.is_cuda else 0.5, method="dense"),
        {FLOOR: 0.8},
    )
    row, _ = measure_row(
        "`attribute` on 32 scans", lambda: ExpectedBoCSoR(model, X, y).attribute(X[:32])
    )
    row.baselines[FLOOR] = 32 * floor
    yield row
    yield measure_row("`Haufe`, paper size", lambda: Haufe(model, X).attribute_global())[0]


def time_other_shapes(device: str) -> Iterator[Row]:
    X, y = simulated.simulate_connectomes(device)
    model, atlas = train_paper_mlp(device), neuro.brainnetome()

    def time_case(
        job: str, model: Callable, X: Tensor, mask: Tensor | None, target: float | None
    ) -> Row:
        check_dense_agrees(model, X, y, feature_mask=mask)
        n_swaps = X[0].numel() if mask is None else len(mask.unique())
        return measure_against_floor(
            job,
            lambda: ExpectedBoCSoR(model, X, y, percentile=20).attribute_global(feature_mask=mask),
            baselines.time_bare_model(model, X) * n_swaps,
            target,
        )[0]

    blocks = neuro.EdgeSpace(atlas, "tril").feature_mask(X, by="gyrus")
    yield time_case("300 gyrus blocks as groups", model, X, blocks, None)
    yield time_case(
        "Deep MLP, 1,024 → 256 → 2", train_unscaled_mlp(X, y, (1024, 256), 25), X, None, 70
    )
    matrices, y = simulated.simulate_connectomes(device, order="matrix")
    tied = neuro.EdgeSpace(atlas, "matrix").feature_mask(matrices)
    flattening = nn.Sequential(nn.Flatten(), *train_unscaled_mlp(matrices, y))
    yield time_case("246 × 246 matrices, tied entries", flattening, matrices, tied, 500)


def time_small_jobs(device: str) -> Iterator[Row]:
    X, y = simulated.simulate_table(device)
    model = train_unscaled_mlp(X, y, steps=200)
    row, result = measure_row(
        "Small job, 2,000 × 15", lambda: BoCSoR(model, X, y).attribute_global()
    )
    check_agreement(result.counts, baselines.run_reference_loop(model, X, y))
    rows = X[result.boundary_indices]
    row.baselines["the paper's loop"] = measure_median_seconds(
        lambda: baselines.run_reference_loop(model, X, y)
    )
    row.baselines["KernelSHAP"] = baselines.time_kernel_shap(model, X, rows[:8]) * len(rows)
    yield row

    X, y = simulated.simulate_blobs(device, 20_000, 200)
    model = train_unscaled_mlp(X, y, (256, 256))
    yield measure_against_floor(
        "Dense path, 20,000 × 200, MLP 256 → 256",
        lambda: ExpectedBoCSoR(model, X, y, method="dense").attribute_global(),
        baselines.time_bare_model(model, X) * 200,
    )[0]


def time_scaling(device: str) -> Iterator[Row]:
    def time_case(n_rows: int, n_features: int, n_classes: int = 2, percentile: float = 20) -> Row:
        X, y = simulated.simulate_blobs(device, n_rows, n_features, n_classes)
        model = train_unscaled_mlp(X, y, steps=40)
        return measure_against_floor(
            f"Scaling: {n_rows:,} × {n_features:,}, {n_classes} classes, percentile {percentile}",
            lambda: ExpectedBoCSoR(model, X, y, percentile=percentile).attribute_global(),
            baselines.time_bare_model(model, X, (256,)) * n_features,
        )[0]

    few, many = time_case(1200, 30_135, percentile=100), time_case(12_000, 30_135, percentile=100)
    many.baselines[LINEAR_SCALING], many.targets[LINEAR_SCALING] = 15 * few.seconds, 1
    yield from (few, many)
    yield time_case(1200, 301_350)
    yield time_case(300, 499_500)
    yield time_case(1200, 30_135, n_classes=10)


JOBS = [time_paper_size, time_other_shapes, time_small_jobs, time_scaling]
