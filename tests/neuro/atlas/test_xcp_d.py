"""XCP-D's own atlases, with simulated signals in files that are named as XCP-D names them.

Its text files have the table's `label`. Its CIFTI files are parcellated by Workbench, and have
the dlabel's names: the table's `cifti_label`, or else `label_7network` where that is not n/a.
"""

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from nibabel import cifti2

import neuro
from neuro import Atlas
from tests.neuro.surfaces import (
    KEYS,
    make_cifti,
    make_dlabel,
    make_dtseries,
    make_grayordinates,
    save_image,
)


def write_outputs(table, directory):
    """Return the paths of time series and of matrices, with shuffled regions, and their edges."""
    signals = np.random.default_rng(0).normal(size=(6, len(table)))
    edges = np.corrcoef(signals.T)[np.tril_indices(len(table), -1)]
    order = np.random.default_rng(1).permutation(len(table))
    table = table.iloc[order]
    series = pd.DataFrame(signals[:, order], columns=table["label"])
    series.to_csv(directory / "timeseries.tsv", sep="\t", index=False)
    series.corr().to_csv(directory / "relmat.tsv", sep="\t", index_label="Node")
    names = table.get("cifti_label", table.get("label_7network")).fillna(table["label"])
    vertex = cifti2.BrainModelAxis.from_surface([0], 1, "cortex_left")
    parcels = cifti2.ParcelsAxis.from_brain_models([(name, vertex) for name in names])
    time = cifti2.SeriesAxis(0, 2, len(series))
    ptseries = make_cifti(series.to_numpy(), time, parcels, "ConnParcelSries")
    pconn = make_cifti(series.corr().to_numpy(), parcels, parcels, "ConnParcels")
    return (
        [save_image(ptseries, directory / "a.ptseries.nii"), directory / "timeseries.tsv"],
        [save_image(pconn, directory / "a.pconn.nii"), directory / "relmat.tsv"],
        edges,
    )


@pytest.mark.parametrize(
    ("name", "suffix", "has_table"),
    [
        *((name, "dlabel.nii", True) for name in ("Gordon", "HCP", "4S156Parcels")),
        *((name, "dlabel.nii", False) for name in ("Gordon", "HCP", "4S156Parcels")),
        ("4S156Parcels", "nii.gz", True),
    ],
)
def test_edge_space_reads_every_xcp_d_output(name, suffix, has_table, real_data, tmp_path):
    (labels,) = (real_data / "xcp_d").glob(f"atlas-{name}_*.{suffix}")
    table = real_data / "xcp_d" / f"atlas-{name}_dseg.tsv"
    series, matrices, edges = write_outputs(pd.read_table(table), tmp_path)
    space = neuro.EdgeSpace(Atlas.from_files(labels, table if has_table else None), "tril")
    for read, paths in ((space.connectivity, series), (space.vectorize, matrices)):
        if name == "Gordon" and not has_table:  # only the table links L_Default_1 to Parcel_1
            with pytest.raises(ValueError, match=r"Load the atlas with the table.*dseg\.tsv"):
                read(paths.pop())
        np.testing.assert_allclose(read(paths), [edges] * len(paths), atol=1e-6)


def test_from_files_reads_dlabel_of_only_voxels(tmp_path):
    dlabel = make_dlabel([5, 1, 5], {0: "???", 1: "a", 5: "b"}, make_grayordinates()[8:])
    atlas = Atlas.from_files(dlabel)
    assert atlas.regions[["x", "y", "z"]].to_numpy().tolist() == [[-4, 0, 0], [-3, 1, 2]]
    brain = neuro.load(neuro.RegionSpace(atlas).map([10, 20]).save(tmp_path))
    assert nib.load(tmp_path / "importance.dscalar.nii").get_fdata().tolist() == [[20, 10, 20]]
    assert brain.to_nifti().get_fdata()[2].tolist() == [[10, 0], [0, 20]]
    scan = make_dtseries(np.arange(len(KEYS), dtype=np.float32)[None] ** 2)
    assert brain.space.atlas.extract(scan).tolist() == [[81, 82]]
