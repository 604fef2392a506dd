"""`fas-monai monitor`: whether a deployed model still fits the images that it gets."""
