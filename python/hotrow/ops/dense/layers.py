"""A stack of packed linear layers. On the CPU it is one call, because a small layer costs less than calling it."""

import sys
from collections.abc import Iterable
from itertools import pairwise
from typing import Any

import numpy as np

from hotrow.arrays import Array, check_float, check_ndim, check_same_dtype, is_compiling, is_tensor
from hotrow.backend import backend_for
from hotrow.cpu.dense.chain import packed_layers
from hotrow.ops.dense.interaction import dot_interaction
from hotrow.ops.dense.linear import check_activation, check_bias, linear
from hotrow.ops.dense.packing import PackedWeight, pack_weight, packed_dtype_name
from hotrow.ops.routing import ON_CPU, route


def _copy_bias(bias: Array | None, weight: PackedWeight) -> Array | None:
    if bias is None:
        return None
    check_bias(bias, *weight.shape)
    return bias.detach().float().clone() if is_tensor(bias) else bias.astype(np.float32)


def _library_of(array: Array) -> Any:
    return sys.modules["torch"] if is_tensor(array) else np


def _joined(inputs: tuple[Array, ...]) -> Array:
    if not inputs:
        raise TypeError("the layers need an input")
    for x in inputs:
        check_float("an input", x)
        check_same_dtype("an input", x, "the first", inputs[0])
        if x.shape[:-1] != inputs[0].shape[:-1]:
            raise ValueError(f"the inputs may differ only in their last axis: {[list(x.shape) for x in inputs]}")
    if not is_compiling():
        backend_for(inputs)  # refuses a mix of kinds or devices
    return _library_of(inputs[0]).concatenate(inputs, -1) if len(inputs) > 1 else inputs[0]


class PackedLayers:
    """A stack of linear layers that is packed for inference, and runs in one call.

    It is an immutable snapshot of the weights, and threads may share it. It gives the same bits as calling `linear` on
    each packed weight in turn.

    Args:
        layers: A tuple `(weight, bias, activation)` for each layer, as `linear` takes them, with None for what a layer
            lacks. Each layer takes the outputs of the one before.
        dtype: How the weights are stored, as for `pack_weight`.

    Attributes:
        in_features (int): The width of the first layer's input.
        out_features (int): The width of the last layer's output.
        dtype (str): The name of the weights' dtype.
    """

    def __init__(self, layers: Iterable[tuple[Array, Array | None, str | None]], dtype: str = "float32") -> None:
        self.dtype = packed_dtype_name(dtype)
        self._layers, flat = [], []
        for layer in layers:
            if not isinstance(layer, (tuple, list)) or len(layer) != 3:
                raise TypeError("each layer must be a tuple (weight, bias, activation), with None for what it lacks")
            weight, bias, activation = layer
            check_activation(activation)
            packed = pack_weight(weight, dtype)
            bias, finite = _copy_bias(bias, packed), bool(_library_of(weight).isfinite(weight).all())
            self._layers.append((packed, bias, activation))
            flat.append((packed.words, packed.shape[0], bias, activation, finite))
        shapes = [weight.shape for weight, _, _ in self._layers]
        if not shapes or any(first[0] != second[1] for first, second in pairwise(shapes)):
            raise ValueError(f"there must be layers, each taking the outputs of the one before, but they are {shapes}")
        self.in_features, self.out_features = shapes[0][1], shapes[-1][0]
        self._weight_count = sum(n * k for n, k in shapes)
        self._flat = tuple(flat)

    def __call__(self, *inputs: Array) -> Array:
        """Passes an input `[..., in_features]` through every layer, and returns `[..., out_features]`.

        Several inputs are first joined side by side, along their last axis.
        """
        result = self._at_once(inputs, False)
        return self._layer_by_layer(_joined(inputs)) if result is None else result

    def after_interaction(self, dense: Array, pooled: Array) -> Array:
        """Computes DLRM's feature interaction, and passes the result through every layer.

        The layers' input is `dense`, followed by the `dot_interaction` of `dense` and the F features in `pooled`.

        Args:
            dense: The output of the bottom layers, `[B, D]`.
            pooled: The result of a lookup, `[B, F * D]`.
        """
        if (result := self._at_once((dense, pooled), True)) is not None:
            return result
        features = _joined((dense, pooled))
        check_ndim("dense", dense, "[B, D]")
        if not (dim := dense.shape[1]) or pooled.shape[1] % dim:
            raise ValueError(f"pooled must hold whole features as wide as dense, {dim}, not {pooled.shape[1]} columns")
        products = dot_interaction(features.reshape(len(dense), features.shape[1] // dim, dim))
        return self._layer_by_layer(_joined((dense, products.to(dense.dtype) if is_tensor(dense) else products)))

    def _at_once(self, inputs: tuple[Array, ...], interact: bool) -> Array | None:
        if is_compiling() or route(inputs) != ON_CPU:
            return None
        return packed_layers(inputs, *self._described(), interact)

    def _described(self) -> tuple[tuple[Any, ...], int, str, int]:
        return self._flat, self.in_features, self.dtype, self._weight_count

    def _layer_by_layer(self, x: Array) -> Array:
        for weight, bias, activation in self._layers:
            x = linear(x, weight, None if bias is None else _library_of(x).asarray(bias), activation)
        return x

    def __repr__(self) -> str:
        return f"PackedLayers({[weight.shape for weight, _, _ in self._layers]}, dtype={self.dtype!r})"
