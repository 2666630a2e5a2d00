import tracemalloc

import nibabel as nib
import numpy as np
import pytest

from neuro import Atlas
from tests.neuro.helpers import make_image, make_line_image


def save_with_scale_factor(data, dtype, path):
    """Store floats in an integer type, for which nibabel picks a scale factor."""
    nib.Nifti1Image(data, np.eye(4), dtype=dtype).to_filename(path)
    assert nib.load(path).dataobj.slope != 1
    return path


@pytest.mark.parametrize(
    ("ids", "dtype"),
    [(range(247), np.uint8), (range(247), np.int16), ([0, 2001, 2002, 9170], np.int16)],
)
def test_from_files_rounds_quantized_labels(ids, dtype, tmp_path):
    path = save_with_scale_factor(
        np.array(ids, float).reshape(-1, 1, 1), dtype, tmp_path / "atlas.nii.gz"
    )
    assert np.ravel(Atlas.from_files(path).volume.dataobj).tolist() == list(ids)


@pytest.mark.parametrize("dtype", [np.uint8, np.int16])
def test_from_files_rejects_smoothed_scaled_labels(dtype, tmp_path):
    smooth = np.linspace(0, 246, 2000).reshape(-1, 1, 1)
    with pytest.raises(ValueError, match="smoothing"):
        Atlas.from_files(save_with_scale_factor(smooth, dtype, tmp_path / "atlas.nii.gz"))


@pytest.mark.parametrize("name", ["scan.nii", "scan.nii.gz", "scan.img"])
def test_extract_bounds_memory_on_scaled_file(name, tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    atlas = Atlas.from_files(make_image(rng.integers(4, size=(20, 21, 22), dtype=np.int16)))
    path = tmp_path / name
    nib.save(nib.Nifti1Image(rng.normal(900, 50, (20, 21, 22, 201)), np.eye(4), dtype="i2"), path)
    expected = atlas.extract(make_image(nib.load(path).get_fdata()))
    volume_bytes = 20 * 21 * 22 * 2
    monkeypatch.setattr("neuro._io.images._CHUNK_BYTES", 4 * volume_bytes)
    for scan in (path, nib.load(path)):
        tracemalloc.start()
        signals = atlas.extract(scan)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        np.testing.assert_allclose(signals, expected, rtol=1e-12)
        assert peak < 100 * volume_bytes  # as floats, the scan takes 800


def test_extract_rejects_truncated_scan(tmp_path):
    path = tmp_path / "scan.nii"
    make_image(np.ones((2, 1, 1, 9), np.int16)).to_filename(path)
    path.write_bytes(path.read_bytes()[:-4])
    with pytest.raises(ValueError, match="truncated"):
        Atlas.from_files(make_line_image([1, 2])).extract(path)
