"""Torch modules. Importing this package imports torch."""

from hotrow.nn import library as library
from hotrow.nn.embeddings import *
from hotrow.nn.linear import *
from hotrow.nn.normalization import *
from hotrow.nn.sharded import *
