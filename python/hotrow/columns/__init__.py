"""Columns of NumPy, pandas, Polars and Arrow as ndarrays. None of the last three is imported until a caller has one.

`reading.py` finds a column's values, missing entries and bags in whatever holds them, and `arrow.py` does so for Arrow.
A `Conversion` says what the values become: ids, hashed ids, offsets or weights.
"""

from hotrow.columns.conversions import Conversion, Text, ToFloats, ToIds, ToIntegers, Vector
from hotrow.columns.reading import is_column, named_columns, read_column
