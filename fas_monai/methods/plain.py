"""The baseline of every comparison."""

from fas_monai.methods.base import Method, register


@register
class Plain(Method):
    """Every sample counts alike."""

    name = "plain"
    uses_groups = False
