"""Torch modules. Importing this package imports torch."""

from hotrow.nn.embeddings import *
from hotrow.nn.linear import *
from hotrow.nn.normalization import *
