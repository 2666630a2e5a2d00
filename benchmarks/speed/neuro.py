"""Time ``neuro`` beside nilearn and NumPy, on simulated data.

The atlases are simulated too: a brain-sized ellipsoid on the 2 mm MNI grid, split among centroids.
"""

import io
import shutil
import statistics
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any

import matplotlib.pyplot as plt
import nibabel as nib
import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from nilearn import masking, plotting
from nilearn.maskers import NiftiLabelsMasker
from scipy.spatial import KDTree
from threadpoolctl import threadpool_limits

import neuro
from benchmarks.common.timing import time_repeats
from benchmarks.speed.rows import Row
from neuro._geometry.surface import Hemisphere, Mesh
from neuro._spaces.space import Space

Call = Callable[[], Any]
BUDGET = 0.3  # seconds of repeats for each side of a row
SHAPE = (91, 109, 91)
AFFINE = nib.affines.from_matvec(np.diag([-2.0, 2, 2]), [90, -126, -72])


def time_job(
    job: str,
    ours: Call,
    baseline: str | None = None,
    *baseline_calls: Call,
    target: float | None = None,
    compare: bool = True,
) -> Row:
    """Time one job beside the baseline's fastest form. ``target`` is the least ratio to reach."""
    times, result = time_repeats(ours, BUDGET)
    measured = Row(job, statistics.median(times))
    if baseline is None:
        return measured
    forms = [time_repeats(call, BUDGET) for call in baseline_calls]
    measured.baselines[baseline] = min(statistics.median(times) for times, _ in forms)
    measured.targets = {baseline: target} if target else {}
    if compare:
        result, expected = (np.asarray(getattr(a, "dataobj", a)) for a in (result, forms[0][1]))
        np.testing.assert_allclose(result, expected, rtol=1e-4, atol=1e-5, err_msg=job)
    return measured


def simulate_volume(n_regions: int) -> nib.Nifti1Image:
    """Label about 200,000 voxels, each with its nearest centroid."""
    points = nib.affines.apply_affine(AFFINE, np.moveaxis(np.indices(SHAPE), 0, -1))
    inside = np.linalg.norm((points - [0, -18, 8]) / [68, 86, 66], axis=-1) < 1
    if n_regions == 246:
        centroids = neuro.brainnetome().regions[["x", "y", "z"]].to_numpy()
    else:
        centroids = np.random.default_rng(0).choice(points[inside], n_regions, replace=False)
    labels = np.zeros(SHAPE, np.int16, order="F")
    labels[inside] = KDTree(centroids).query(points[inside])[1] + 1
    image = nib.Nifti1Image(labels, AFFINE)
    image.set_sform(AFFINE, "mni")
    return image


def compute_edges_with_numpy(scans: np.ndarray, n_threads: int | None) -> np.ndarray:
    lower = np.flatnonzero(np.tri(scans.shape[2], k=-1))
    edges = np.empty((len(scans), len(lower)), scans.dtype)
    with threadpool_limits(n_threads, "blas"):
        for edge_row, scan in zip(edges, scans, strict=True):
            edge_row[:] = np.corrcoef(scan, rowvar=False, dtype=scans.dtype).take(lower)
    return edges


def time_data_jobs(atlas: neuro.Atlas, volume: nib.Nifti1Image) -> Iterator[Row]:
    rng, n = np.random.default_rng(0), len(atlas)
    regions, edges = neuro.RegionSpace(atlas), neuro.EdgeSpace(atlas, "tril")
    values, weights = rng.normal(size=n), rng.normal(size=edges.shape)
    masker = NiftiLabelsMasker(
        volume, resampling_target=None, standardize=None, reports=False
    ).fit()
    inverse = "NiftiLabelsMasker.inverse_transform"
    yield time_job(f"load a 2 mm atlas, {n:,} regions", lambda: neuro.Atlas.from_files(volume))
    yield time_job(
        f"map + to_nifti, 2 mm, {n:,} regions",
        lambda: regions.map(values).to_nifti(),
        inverse,
        lambda: masker.inverse_transform(values),
        target=50,
    )
    lower = np.tril_indices(n, -1)

    def map_edges_with_nilearn() -> nib.Nifti1Image:
        sums = sum(np.bincount(ends, np.abs(weights), n) for ends in lower)
        return masker.inverse_transform(sums / (n - 1))

    yield time_job(
        f"map + to_nifti, 2 mm, {len(weights):,} edges",
        lambda: edges.map(weights).to_nifti(),
        inverse,
        map_edges_with_nilearn,
        target=50,
    )
    scan = nib.Nifti1Image(rng.random((40, *SHAPE[::-1]), np.float32).T, AFFINE)
    yield time_job(
        f"extract, 40 volumes, {n:,} regions",
        lambda: atlas.extract(scan),
        "NiftiLabelsMasker.transform",
        lambda: masker.transform(scan),
    )
    scans = rng.random((1200 if n == 246 else 60, 200, n), np.float32)
    yield time_job(
        f"connectivity, {len(scans):,} scans, {n:,} regions",
        lambda: edges.connectivity(scans),
        "numpy.corrcoef",
        lambda: compute_edges_with_numpy(scans, None),
        lambda: compute_edges_with_numpy(scans, 1),
    )
    brain = edges.map(weights)
    yield time_job(
        f"edges, regions and blocks, {len(weights):,} edges",
        lambda: (brain.edges(), brain.regions(), brain.blocks()),
    )
    with tempfile.TemporaryDirectory() as directory:
        yield time_job(
            f"save, {len(weights):,} edges", lambda: brain.save(directory, overwrite=True)
        )
        yield time_job(f"load, {len(weights):,} edges", lambda: neuro.load(directory))
        yield time_job(
            f"report, {len(weights):,} edges",
            lambda: neuro.report({"Noise": brain}, f"{directory}/report.html"),
        )


def time_voxel_map(volume: nib.Nifti1Image) -> Row:
    mask = nib.Nifti1Image((np.asarray(volume.dataobj) > 0).astype(np.uint8), AFFINE)
    space = neuro.VoxelSpace(mask)
    values = np.random.default_rng(0).random(space.shape, np.float32)
    return time_job(
        f"map + to_nifti, {len(values):,} voxels",
        lambda: space.map(values).to_nifti(),
        "nilearn.masking.unmask",
        lambda: masking.unmask(values, mask),
    )


def simulate_dlabel() -> nib.Cifti2Image:
    """Label 91,282 grayordinates, as many as HCP has, with 246 regions in runs of 25."""
    models = nib.cifti2.BrainModelAxis
    axis = models.from_surface(np.arange(29696), 32492, "cortex_left")
    axis += models.from_surface(np.arange(29716), 32492, "cortex_right")
    is_subcortical = np.arange(np.prod(SHAPE)).reshape(SHAPE) < 31870
    axis += models.from_mask(is_subcortical, "thalamus_left", AFFINE)
    keys = np.random.default_rng(0).integers(1, 247, len(axis) // 25 + 1).repeat(25)[: len(axis)]
    names = {key: (f"region {key}", (0, 0, 0, 1)) for key in range(1, 247)}
    labels = nib.cifti2.LabelAxis(["atlas"], [names])
    return nib.Cifti2Image(keys[None].astype(np.float32), (labels, axis))


def time_cifti_extraction(n_frames: int = 1200) -> Row:
    """Time both tools from disk. Ours has parsed the header before, as in a study."""
    dlabel = simulate_dlabel()
    axes = nib.cifti2.SeriesAxis(0, 0.72, n_frames), dlabel.header.get_axis(1)
    data = np.random.default_rng(0).random((len(axes[1]), n_frames), np.float32).T
    with tempfile.TemporaryDirectory() as directory:
        labels, scan, means = (
            f"{directory}/a.{kind}.nii" for kind in ("dlabel", "dtseries", "ptseries")
        )
        dlabel.to_filename(labels)
        nib.Cifti2Image(data, axes).to_filename(scan)
        extract = partial(neuro.Atlas.from_files(labels).extract, scan)
        job = f"extract, dtseries of {n_frames:,} frames"
        if shutil.which("wb_command") is None:
            return time_job(job, extract)
        command = ["wb_command", "-cifti-parcellate", scan, labels, "COLUMN", means]
        workbench = partial(subprocess.run, command, check=True)
        measured = time_job(
            job, extract, "wb_command -cifti-parcellate", workbench, target=1, compare=False
        )
        np.testing.assert_allclose(extract(), nib.load(means).get_fdata(), rtol=1e-5)
    return measured


def render_png(plot: Callable[..., Any], *arguments: Any, **options: Any) -> None:
    figure = Figure(figsize=(3.5, 3.5))
    plot(*arguments, axes=figure.add_axes((0, 0, 1, 1)), **options)
    figure.savefig(io.BytesIO(), format="png", dpi=300)


def time_figures(atlas: neuro.Atlas) -> Iterator[Row]:
    """Time figures of one map at one size. They are not identical to nilearn's."""
    space = neuro.EdgeSpace(atlas, "tril")
    brain = space.map(np.random.default_rng(0).normal(size=space.shape))
    image, centroids = brain.to_nifti(), atlas.regions[["x", "y", "z"]].to_numpy()
    nearest = {"resampling_interpolation": "nearest"}
    baselines = {
        "plot_volume": partial(
            plotting.plot_stat_map,
            image,
            display_mode="z",
            cut_coords=[-30, -15, 0, 15, 30, 45],
            **nearest,
        ),
        "plot_glass": partial(plotting.plot_glass_brain, image, **nearest),
        "plot_connectome": partial(
            plotting.plot_connectome,
            brain.matrix(),
            centroids,
            edge_threshold=abs(brain.edges(30)["importance"].iloc[-1]),
        ),
    }
    for name in (*baselines, "plot_surface", "plot_circle", "plot_blocks"):
        ours, baseline = partial(render_png, getattr(neuro, name), brain), baselines.get(name)
        title = baseline and f"nilearn.plotting.{baseline.func.__name__}"
        baseline_calls = [partial(render_png, baseline)] if baseline else []
        yield time_job(f"{name}, to PNG", ours, title, *baseline_calls, compare=False)

    def plot_first_surface() -> (
        None
    ):  # a new space, so the volume is sampled and the views are made
        render_png(neuro.plot_surface, neuro.RegionSpace(atlas).map(np.arange(len(atlas))))

    def plot_six_surfaces() -> None:
        figure = neuro.plot_maps(dict.fromkeys("ABCDEF", brain))
        figure.savefig(io.BytesIO(), format="png")
        plt.close(figure)

    yield time_job("plot_surface, to PNG, a space's first map", plot_first_surface)
    yield time_job("plot_maps, six surfaces, to PNG", plot_six_surfaces)


def time_brain_maps(device: str) -> Iterator[Row]:
    for n_regions in (246, 1000):
        volume = simulate_volume(n_regions)
        atlas = neuro.Atlas.from_files(volume)
        atlas.regions["gyrus"] = np.arange(len(atlas)) * 24 // len(atlas)
        yield from time_data_jobs(atlas, volume)
        if n_regions == 246:
            yield time_voxel_map(volume)
            yield time_cifti_extraction()
            yield from time_figures(atlas)


def simulate_spaces(scale: int) -> Iterator[tuple[Space, Mesh | None]]:
    """Yield edges, voxels and grayordinates, each with ``scale`` times the usual feature count."""
    ids = np.arange(1, round(268 * scale**0.5) + 1)
    table = pd.DataFrame({"id": ids, "name": [f"region {i}" for i in ids], "network": ids % 10})
    yield neuro.EdgeSpace(neuro.Atlas(table), "tril"), None

    table = table[:246]
    side = round((200_000 * scale) ** (1 / 3))
    labels = np.arange(side**3).reshape((side,) * 3) * len(table) // side**3 + 1
    atlas = neuro.Atlas(table, nib.Nifti1Image(labels.astype(np.int16), AFFINE))
    yield neuro.VoxelSpace(nib.Nifti1Image(np.ones_like(labels, np.uint8), AFFINE), atlas), None

    side = round((45_000 * scale) ** 0.5)  # each hemisphere is a square of triangles
    corners = np.arange(side**2).reshape(side, side)[:-1, :-1].reshape(-1, 1)
    faces = np.vstack([corners + np.array([0, 1, side]), corners + np.array([1, side, side + 1])])
    points = np.zeros((side**2, 3))
    hemisphere = Hemisphere(points, points, faces, points[:, 0])
    left, right = (
        nib.cifti2.BrainModelAxis.from_mask(np.ones(side**2), f"cortex_{name}")
        for name in ("left", "right")
    )
    keys = np.arange(2 * side**2) * len(table) // (2 * side**2) + 1
    names = {key: (f"region {key}", (0, 0, 0, 1)) for key in table["id"]}
    axes = nib.cifti2.LabelAxis(["atlas"], [names]), left + right
    atlas = neuro.Atlas(table, surface=nib.Cifti2Image(keys[None].astype(np.float32), axes))
    yield neuro.GrayordinateSpace(axes[1], atlas), Mesh("grid", hemisphere, hemisphere)


def simulate_study(space: Space) -> SimpleNamespace:
    """Return random results, in which 1% of the features are significant, in clusters of 50."""
    rng, count = np.random.default_rng(0), space.count_features()
    effect, p_values = rng.normal(size=count), 5 * rng.random(count)
    members = list(np.arange(count // 5000 * 50).reshape(-1, 50))
    columns = ["n_features", "importance", "effect", "statistic", "p_value", "p_fdr", "p_fwe"]
    levels = {}
    for name, level in space.get_levels("region", "network").items():
        groups = level.columns if level.ndim == 2 else level.cat.categories
        levels[name] = pd.DataFrame(0.01, pd.Index(groups, name=name), columns)
    index = pd.RangeIndex(1, len(members) + 1, name="cluster")
    levels["cluster"] = pd.DataFrame(0.01, index, columns).assign(features=members)
    maps = dict.fromkeys(["p_values", "p_fdr", "p_fwe"], p_values.clip(max=1))
    test = SimpleNamespace(
        kind="model_use", observed=effect, statistic=effect, levels=levels, **maps
    )
    return SimpleNamespace(tests={"noise": test}, effect=effect, classes=[0, 1])


def time_level_jobs(space: Space, mesh: Mesh | None) -> Iterator[Row]:
    study, size = simulate_study(space), f"{space.count_features():,} {space.feature_type}"
    levels = study.tests["noise"].levels
    yield time_job(
        f"get_levels, three levels, {size}", partial(space.get_levels, *levels, mesh=mesh)
    )
    yield time_job(f"map, three levels, {size}", lambda: list(map(space.map, levels.values())))
    yield time_job(
        f"make_findings_table, features and three levels, {size}",
        lambda: [neuro.make_findings_table(study, space, "noise", key) for key in (None, *levels)],
    )


def time_levels(device: str) -> Iterator[Row]:
    for scale in (1, 10):
        for space, mesh in simulate_spaces(scale):
            yield from time_level_jobs(space, mesh)


JOBS = [time_brain_maps, time_levels]
