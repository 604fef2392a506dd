"""`fas-monai serve`: a DICOM storage server that scores what it receives, and forwards its reports."""
