"""What torch and trainers do to a model. Each script returns its model, and anything else to compare."""

from tests.twins.rule import SCRIPTS
from tests.twins.scripts import gradients, optimizers, parameters, saving

__all__ = ["SCRIPTS", "gradients", "optimizers", "parameters", "saving"]
