"""Made-up scans: a bright ball to find, in a body with noise and with bars that are as bright."""

import nibabel
import numpy as np
from pydicom.dataset import Dataset, FileMetaDataset
from pydicom.uid import CTImageStorage, ExplicitVRLittleEndian, generate_uid

WINDOW = [-100, 300]


def phantom(rng, side=16, slices=3):
    """Levels as in CT, and the mask, along a NIfTI file's axes."""
    x, y, z = np.meshgrid(*[np.linspace(0, 1, side)] * 2, np.linspace(-1, 1, slices), indexing="ij")
    centre, radii = rng.uniform(0.25, 0.75, 2), rng.uniform(0.12, 0.25, 2)
    ball = ((x - centre[0]) / radii[0]) ** 2 + ((y - centre[1]) / radii[1]) ** 2 + z**2 / 2 < 1
    angle = rng.uniform(0, np.pi)
    bar = np.abs(np.cos(angle) * (x - 0.5) + np.sin(angle) * (y - rng.uniform())) < 0.015
    levels = rng.normal(rng.uniform(20, 60), 50, ball.shape) + 100 * (ball | bar)
    return levels.astype(np.int16), ball.astype(np.uint8)


def save_nifti(path, values, affine=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.save(nibabel.Nifti1Image(values, np.eye(4) if affine is None else affine), path)


def save_phantoms(folder, patients, seed=0, suffix=".nii.gz", **size):
    rng = np.random.default_rng(seed)
    for patient in range(patients):
        for part, values in zip(("images", "masks"), phantom(rng, **size), strict=True):
            save_nifti(folder / part / f"p{patient:05}{suffix}", values)
    return folder


def save_dicom(path, stored, patient, kind="MONOCHROME2", **tags):
    file = Dataset()
    file.file_meta = FileMetaDataset()
    file.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
    file.SOPClassUID, file.SOPInstanceUID, file.PatientID = CTImageStorage, generate_uid(), patient
    file.set_pixel_data(stored, kind, 8 * stored.itemsize)
    file.update(tags)
    path.parent.mkdir(parents=True, exist_ok=True)
    file.save_as(path, enforce_file_format=True)
