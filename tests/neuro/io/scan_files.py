"""Writers of simulated scans in the layouts of AFNI, C-PAC and CONN."""

import numpy as np
from scipy.io import savemat


def write_netcc(path, matrices, ids, names=None):
    """Write as 3dNetCorr does, which names a region by its id where it has no label table."""
    names = [f"{label:03d}" for label in ids] if names is None else names
    lines = [f"# {len(ids)}  # Number of network ROIs"]
    lines += [f"# {len(matrices)}  # Number of netcc matrices", "# WITH_ROI_LABELS"]
    lines += ["\t".join(f" {label:>10} " for label in labels) for labels in (names, ids)]
    for title, matrix in matrices.items():
        lines += [f"# {title}", *("\t".join(f"{value:12.4f}" for value in row) for row in matrix)]
    path.write_text("\n".join(lines) + "\n")
    return path


def write_netts(path, signals, ids=None):
    rows = [[f"{value:.3e}" for value in series] for series in np.transpose(signals)]
    if ids is not None:
        rows = [[str(label), *row] for label, row in zip(ids, rows, strict=True)]
    path.write_text("".join("\t".join(row) + "\n" for row in rows))
    return path


def write_roi_stats(path, signals, labels, layout="C-PAC"):
    """Write as 3dROIstats does by default or with -1Dformat, or as C-PAC rewrites the latter."""
    header = [f"Mean_{label}  " for label in labels]
    rows = [[f"{value:f}" for value in volume] for volume in np.asarray(signals)]
    if layout == "C-PAC":
        lines = ["#" + ",".join(header), *map(",".join, rows)]
    elif layout == "default":
        lines = ["\t".join(["File", "Sub-brick", *header])]
        lines += ["\t".join(["a/bold.nii", f"{t}[?]", *row]) for t, row in enumerate(rows)]
    else:
        lines = ["#File\tSub-brick", "\t\t#\t" + "\t".join(header)]
        lines += [f"#a/bold.nii\t{t}[?]\n\t\t\t" + "\t".join(row) for t, row in enumerate(rows)]
    path.write_text("\n".join(lines) + "\n")
    return path


def write_conn(path, matrices, names):
    """Write (scans, regions, regions) as resultsROI_Condition001.mat, with one extra target."""
    stack = np.where(np.eye(len(names), dtype=bool), np.nan, matrices)
    stack = np.concatenate([stack, np.full((*stack.shape[:2], 1), 0.5)], axis=2)
    variables = {
        "Z": np.moveaxis(stack, 0, 2).squeeze(),
        "names": np.array(names, object),
        "names2": np.array([*names, "Grey Matter"], object),
        "SE": np.ones((len(stack), len(names) + 1)),
        "DOF": np.ones(len(stack)),
    }
    savemat(path, variables, do_compression=True)
    return path
