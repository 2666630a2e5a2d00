import matplotlib.pyplot as plt
import pytest

import neuro


@pytest.fixture(autouse=True)
def close_figures():
    plt.close("all")
    yield
    plt.close("all")


@pytest.fixture(scope="session")
def sphere_atlas():
    """Return Brainnetome with a volume of spheres, which needs no data directory."""
    return neuro.brainnetome(neuro.brainnetome().with_spheres().volume)


@pytest.fixture(scope="session")
def aal(real_data):
    directory = real_data / "abide"
    return neuro.Atlas.from_files(
        directory / "aal_mask_pad.nii.gz", directory / "atlas-AAL116_dseg.tsv"
    )


@pytest.fixture
def small_atlas():
    return neuro.brainnetome().subset([1, 2, 3, 4])


@pytest.fixture(scope="session")
def brainnetome_files(real_data):
    """Return the paths of the real volume, and of three forms of the surface labels."""
    directory = real_data / "surface"
    return {
        "volume": real_data / "brainnetome" / "BN_Atlas_246_2mm.nii.gz",
        "cortex": directory / "fsaverage.BN_Atlas.32k_fs_LR.dlabel.nii",
        "whole": directory / "fsaverage.BN_Atlas.32k_fs_LR_246regions.dlabel.nii",
        "annot": (directory / "lh.BN_Atlas.annot", directory / "rh.BN_Atlas.annot"),
    }
