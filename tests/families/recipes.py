"""What each family needs beyond the general rules. A family that is not listed needs nothing."""

from . import inputs


class Recipe:
    """How to make the inputs, the class and output field if not the usual ones, and config settings."""

    def __init__(self, inputs=inputs.text, *, model=None, output=None, generates=True, **settings):
        self.inputs = inputs
        self.model = model
        self.output = output
        self.generates = generates
        self.settings = settings


RECIPES = {}
