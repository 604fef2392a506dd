"""A MONAI Deploy application around the SDK's own inference operator, with none of our operators."""

import numpy as np
from monai.deploy.conditions import CountCondition
from monai.deploy.core import AppContext, Application, Fragment, Image, IOType, Operator
from monai.deploy.operators import DICOMDataLoaderOperator, DICOMSeriesToVolumeOperator
from monai.deploy.operators.monai_bundle_inference_operator import IOMapping, MonaiBundleInferenceOperator


def read_series(folder):
    """The array and the metadata that the SDK's own operators make of a folder's one series."""
    (study,) = DICOMDataLoaderOperator(Fragment()).load_data_to_studies(folder)
    (series,), converter = study.get_all_series(), DICOMSeriesToVolumeOperator(Fragment())
    converter.prepare_series(series)
    return converter.generate_voxel_data(series), converter.create_metadata(series)


def probabilities(bundle, inputs):
    """Each input is an array, or the array and the metadata of an `Image`."""
    waiting, found = list(inputs), []

    class Source(Operator):
        def setup(self, spec):
            spec.output("image")

        def compute(self, op_input, op_output, context):
            own = waiting.pop(0)
            op_output.emit(Image(*own) if isinstance(own, tuple) else own, "image")

    class Sink(Operator):
        def setup(self, spec):
            spec.input("pred")

        def compute(self, op_input, op_output, context):
            found.append(np.asarray(op_input.receive("pred")))

    class Stock(Application):
        def compose(self):
            model = MonaiBundleInferenceOperator(
                self,
                app_context=AppContext({}),
                bundle_path=bundle,
                input_mapping=[IOMapping("image", Image, IOType.IN_MEMORY)],
                output_mapping=[IOMapping("pred", np.ndarray, IOType.IN_MEMORY)],
                name="model",
            )
            self.add_flow(Source(self, CountCondition(self, len(waiting)), name="source"), model)
            self.add_flow(model, Sink(self, name="sink"))

    Stock(["stock"]).run()
    return np.array(found)
