"""DICOM: series of images, and the segments and contours that are drawn on them."""
