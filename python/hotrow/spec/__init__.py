"""Descriptions that the facade and both back ends share. They are plain data, and call no back end."""

from hotrow.spec.cache_plan import BankPlan, CachePlan
from hotrow.spec.layout import MAX_POOLED, UNPOOLED, WINNERS, Feature, Layout
from hotrow.spec.optimizers import OPTIMIZERS, SGD, Adagrad, Adam, Ftrl, Optimizer, RowwiseAdagrad, check_setting
from hotrow.spec.query import Groups, Query, Rows
from hotrow.spec.table import MOST_ROWS, POOLINGS, QUANTIZED_DTYPES, Table, check_count
