"""Small simulated surface and CIFTI files, written by nibabel."""

import nibabel as nib
import numpy as np
from nibabel import cifti2

NAMES = {0: "???", 1: "front_L", 2: "front_R", 3: "back_L", 4: "back_R", 5: "nucleus_L"}
KEYS = np.array([1, 1, 3, 0, 4, 2, 2, 4, 5, 0, 5])
AFFINE = np.diag([-2.0, 2, 2, 1])


def make_grayordinates(n_vertices=6, affine=AFFINE):
    """Return four vertices on the left, four on the right, and three voxels."""
    left = cifti2.BrainModelAxis.from_surface([0, 1, 3, 4], n_vertices, "cortex_left")
    right = cifti2.BrainModelAxis.from_surface([1, 2, 4, 5], n_vertices, "cortex_right")
    mask = np.zeros((3, 2, 2))
    mask[[1, 2, 2], [0, 0, 1], [1, 0, 1]] = 1
    return left + right + cifti2.BrainModelAxis.from_mask(mask, "thalamus_left", affine)


def make_dlabel(keys=KEYS, names=NAMES, axis=None):
    labels = cifti2.LabelAxis(["atlas"], [{key: (names[key], (0, 0, 0, 1)) for key in names}])
    return make_cifti(
        np.array([keys], np.float32), labels, axis or make_grayordinates(), "ConnDenseLabel"
    )


def make_dtseries(data, axis=None):
    time = cifti2.SeriesAxis(0, 0.72, len(data))
    return make_cifti(data, time, axis or make_grayordinates(), "ConnDenseSeries")


def make_cifti(data, rows, columns, intent):
    image = nib.Cifti2Image(data, (rows, columns))
    image.nifti_header.set_intent(intent)
    return image


def make_label_gifti(keys, names, side):
    image = nib.GiftiImage(meta=nib.gifti.GiftiMetaData(AnatomicalStructurePrimary=f"Cortex{side}"))
    image.add_gifti_data_array(nib.gifti.GiftiDataArray(np.array(keys, np.int32), "label"))
    for key, name in enumerate(names):
        label = nib.gifti.GiftiLabel(key)
        label.label = name
        image.labeltable.labels.append(label)
    return image


def write_annot(path, keys, names):
    colors = np.array([[10 * key + 1, 0, 0, 0] for key in range(len(names))])
    nib.freesurfer.write_annot(path, np.array(keys), colors, names)
    return path


def save_image(image, path):
    image.to_filename(path)
    return path
