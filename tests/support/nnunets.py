"""Small data sets for the real nnU-Net: our plans, and its own preprocessing and trainers."""

import json
import os
from pathlib import Path

import numpy as np
import SimpleITK as sitk

NAME = "Dataset007_Toy"
CLASSES = {"background": 0, "organ": 1, "lesion": 2}


def environment(root):
    folders = {name: str(Path(root, name)) for name in ("nnUNet_raw", "nnUNet_preprocessed")}
    others = {"nnUNet_compile": "f", "nnUNet_n_proc_DA": "0", "nnUNet_def_n_proc": "1"}
    return folders | others | {"nnUNet_results": str(Path(root, "nnUNet_results"))}


def configuration(name, patch, channels=1, masked=False, spacing=1, stages=3, batch_size=2):
    """A network of few features, which halves each edge until it is four voxels long."""
    axes = len(patch)
    strides = [
        [2 if stage and edge >> stage >= 4 else 1 for edge in patch] for stage in range(stages)
    ]
    network = {
        "n_stages": stages,
        "features_per_stage": [8 << stage for stage in range(stages)],
        "conv_op": f"torch.nn.modules.conv.Conv{axes}d",
        "kernel_sizes": [[3] * axes] * stages,
        "strides": strides,
        "n_conv_per_stage": [1] * stages,
        "n_conv_per_stage_decoder": [1] * (stages - 1),
        "conv_bias": True,
        "norm_op": f"torch.nn.modules.instancenorm.InstanceNorm{axes}d",
        "norm_op_kwargs": {"eps": 1e-5, "affine": True},
        "dropout_op": None,
        "dropout_op_kwargs": None,
        "nonlin": "torch.nn.LeakyReLU",
        "nonlin_kwargs": {"inplace": True},
    }
    plan = {
        "data_identifier": f"nnUNetPlans_{name}",
        "preprocessor_name": "DefaultPreprocessor",
        "batch_size": batch_size,
        "batch_dice": False,
        "patch_size": list(patch),
        "median_image_size_in_voxels": list(patch),
        "spacing": [spacing] * axes,
        "normalization_schemes": ["ZScoreNormalization"] * channels,
        "use_mask_for_norm": [masked] * channels,
        "architecture": {
            "network_class_name": "dynamic_network_architectures.architectures.unet.PlainConvUNet",
            "arch_kwargs": network,
            "_kw_requires_import": ["conv_op", "norm_op", "dropout_op", "nonlin"],
        },
    }
    for kind in ("data", "seg", "probabilities"):
        plan[f"resampling_fn_{kind}"] = "resample_data_or_seg_to_shape"
        plan[f"resampling_fn_{kind}_kwargs"] = {"is_seg": kind == "seg", "order": 1}
    return plan


def describe(configurations, channels=1, labels=CLASSES, order=(0, 1, 2), **more):
    """Write the files that nnU-Net's planning leaves, and return their folder."""
    plans = {
        "dataset_name": NAME,
        "plans_name": "nnUNetPlans",
        "original_median_spacing_after_transp": [1, 1, 1],
        "original_median_shape_after_transp": [1, 1, 1],
        "image_reader_writer": "SimpleITKIO",
        "transpose_forward": list(order),
        "transpose_backward": np.argsort(order).tolist(),
        "configurations": configurations,
        "label_manager": "LabelManager",
        "foreground_intensity_properties_per_channel": {str(n): {} for n in range(channels)},
    }
    names = {str(n): f"MRI{n}" for n in range(channels)}
    dataset = {"channel_names": names, "labels": labels, "file_ending": ".nrrd"} | more
    folder = Path(os.environ["nnUNet_preprocessed"], NAME)  # noqa: SIM112
    folder.mkdir(parents=True, exist_ok=True)
    files = {"nnUNetPlans": plans, "dataset": dataset, "dataset_fingerprint": {}}
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


def preprocess(folder, cases, names):
    """Run nnU-Net's preprocessor for these configurations, on images and a label by case."""
    from nnunetv2.preprocessing.preprocessors.default_preprocessor import DefaultPreprocessor
    from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

    plans = PlansManager(str(folder / "nnUNetPlans.json"))
    dataset = str(folder / "dataset.json")
    images, labels = folder / "images", folder / "gt_segmentations"
    for case, (channels, label) in cases.items():
        files = [images / f"{case}_{number:04}.nrrd" for number in range(len(channels))]
        files.append(labels / f"{case}.nrrd")
        for path, array in zip(files, [*channels, label], strict=True):
            path.parent.mkdir(exist_ok=True)
            sitk.WriteImage(sitk.GetImageFromArray(array), path)
        for name in names:
            plan = plans.get_configuration(name)
            (folder / plan.data_identifier).mkdir(exist_ok=True)
            *sources, drawn = map(str, files)
            DefaultPreprocessor(verbose=False).run_case_save(
                str(folder / plan.data_identifier / case), sources, drawn, plans, plan, dataset
            )


def trainer(kind, name="3d_fullres", fold=0):
    """Make a trainer of this class as `nnUNetv2_train` does, but without its network."""
    import torch

    folder = Path(os.environ["nnUNet_preprocessed"], NAME)  # noqa: SIM112
    plans, dataset = (
        json.loads((folder / f"{file}.json").read_text()) for file in ("nnUNetPlans", "dataset")
    )
    made = kind(plans | {"continue_training": False}, name, fold, dataset, torch.device("cpu"))
    made._set_batch_size_and_oversample()
    return made
