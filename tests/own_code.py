"""A user's own transform, which a stored model finds by its name."""

from monai.transforms import MapTransform


class GreenOnlyd(MapTransform):
    def __call__(self, data):
        return {**data, "image": data["image"][1:2]}
