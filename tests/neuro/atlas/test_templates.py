import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from nilearn import image as nilearn_image

import neuro
from neuro import Atlas
from tests.neuro.helpers import make_image, make_line_image
from tests.neuro.surfaces import save_image

LOADERS = {
    "path": str,
    "nibabel": nib.load,
    "nilearn": nilearn_image.load_img,
    "proxy": lambda path: nib.Nifti1Image(nib.load(path).dataobj, np.eye(4)),
}


def save_line_image(directory, entities, values=(1, 1)):
    return save_image(make_line_image(values), directory / f"{entities}.nii")


def make_icbm_2009c_scan():
    affine = nib.affines.from_matvec(4 * np.eye(3), [-96.5, -132.5, -78.5])
    return make_image(np.ones((49, 58, 49), np.uint8), affine)


@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.parametrize("space", ["anat", "MNIPediatricAsym", "MNI152NLin2009cAsym", "Talairach"])
def test_atlas_rejects_other_template_unless_aligned(space, loader, tmp_path):
    atlas = Atlas.from_files(save_line_image(tmp_path, "tpl-MNI152NLin6Asym_dseg", [1, 2]))
    scan = LOADERS[loader](save_line_image(tmp_path, f"sub-1_space-{space}_bold"))
    for call in (
        atlas.extract,
        atlas.resample_to,
        lambda mask: atlas.extract(make_line_image([3, 4]), mask=mask),
        lambda mask: neuro.VoxelSpace(mask, atlas),
    ):
        with pytest.raises(ValueError, match=f"{space}, and the atlas in MNI152NLin6Asym.*aligned"):
            call(scan)
    aligned = atlas.resample_to(scan, aligned=True)
    other_subject = save_line_image(tmp_path, f"sub-2_space-{space}_bold", [5, 6])
    assert aligned.extract(other_subject).tolist() == [[5, 6]]
    assert neuro.VoxelSpace(scan, aligned).map([7, 8]).regions()["importance"].tolist() == [7, 8]
    assert atlas.template == "MNI152NLin6Asym"


@pytest.mark.parametrize(
    ("first", "second", "is_accepted"),
    [
        ("space-MNI152NLin6Asym", "space-MNI152NLin6ASym_res-2", True),
        ("space-MNI152NLin6Asym", "space-MNI152NLin6", True),
        ("space-MNI152NLin6Asym", "space-MNI", True),
        ("space-MNI152NLin6Asym", "space-template", True),
        ("space-MNI152NLin6Asym", "task-rest", True),
        ("space-MNI152NLin6Asym", "space-MNI152NLin6Sym", False),
        ("space-MNI152NLin6Asym", "order_FSLMNI152_2mm", True),
        ("space-MNI152NLin2009cAsym", "order_FSLMNI152_2mm", False),
        ("space-MNI152NLin2009cAsym", "tpl-MNI152NLin2009aAsym", True),
        ("space-MNI152", "space-MNIColin27", True),
        ("space-MNI152", "space-MNIInfant", False),
        ("space-MNI152", "space-T1w", False),
        ("space-anat", "space-T1w", True),
        ("tpl-MNIInfant_cohort-1", "space-MNIInfant+1", True),
        ("tpl-MNIInfant_cohort-1", "space-MNIInfant", True),
        ("tpl-MNIInfant_cohort-1", "space-MNIInfant_cohort-10", False),
    ],
)
def test_extract_compares_templates_symmetrically(first, second, is_accepted, tmp_path):
    paths = [save_line_image(tmp_path, entities) for entities in (first, second)]
    for volume, scan in (paths, paths[::-1]):
        if is_accepted:
            assert Atlas.from_files(volume).extract(scan).tolist() == [[1]]
        else:
            with pytest.raises(ValueError, match="is in the space"):
                Atlas.from_files(volume).extract(scan)


def test_resample_to_infers_template_without_file_name(sphere_atlas, tmp_path):
    path = save_image(make_icbm_2009c_scan(), tmp_path / "space-MNI152NLin2009cAsym_bold.nii")
    scan = nilearn_image.load_img(path, dtype="float32")
    assert scan.get_filename() is None
    with pytest.raises(ValueError, match="MNI152NLin2009c, and the atlas in MNI152NLin6Asym"):
        sphere_atlas.resample_to(scan)
    aligned = sphere_atlas.resample_to(scan, aligned=True)
    neuro.VoxelSpace(scan, aligned).map(np.ones(scan.shape)).save(tmp_path / "map")
    for atlas in (
        aligned,
        neuro.brainnetome(aligned.volume),
        neuro.load(tmp_path / "map").space.atlas,
    ):
        assert atlas.extract(path).tolist() == [[1] * 246]


def test_resample_to_rejects_native_scan_for_unnamed_mni_atlas(sphere_atlas, tmp_path):
    atlas = Atlas.from_files(sphere_atlas.volume)
    native = save_image(make_icbm_2009c_scan(), tmp_path / "sub-1_space-T1w_bold.nii")
    with pytest.raises(ValueError, match="T1w, and the atlas in MNI,"):
        atlas.resample_to(native)
    assert atlas.resample_to(make_icbm_2009c_scan()).volume.shape == (49, 58, 49)


def test_from_nilearn_keeps_template(tmp_path):
    fetched = {"maps": make_line_image([1, 1]), "lut": pd.DataFrame({"index": [1], "name": ["A"]})}
    scan = save_line_image(tmp_path, "space-MNI152NLin2009cAsym_bold")
    assert Atlas.from_nilearn(fetched | {"template": "MNI?"}).extract(scan).tolist() == [[1]]
    with pytest.raises(ValueError, match="the atlas in MNI152NLin6Asym"):
        Atlas.from_nilearn(fetched | {"template": "MNI152NLin6Asym"}).extract(scan)
