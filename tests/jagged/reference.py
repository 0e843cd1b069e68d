"""Plain-torch versions of the jagged operators, and inputs for them."""

import itertools

import torch
from hypothesis import strategies as st

LENGTHS = st.lists(st.sampled_from([0, 0, 1, 2, 3, 7, 16, 17, 40, 70]), max_size=12)
ROW_SHAPES = st.sampled_from([(), (), (1,), (2,), (3,), (5,), (8,), (16,), (25,), (64,), (2, 3), (0,)])
LAYOUTS = st.sampled_from(["contiguous", "wider", "stepped"])
INDEX_DTYPES = st.sampled_from([torch.int32, torch.int64])


def offsets_of(lengths, dtype=torch.int64):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=dtype)


@st.composite
def nested_levels(draw):
    """Offsets for one to three levels, and a padded length for each."""
    levels = [offsets_of(draw(LENGTHS), draw(INDEX_DTYPES))]
    lengths = [draw(st.sampled_from([0, 1, 2, 16, 33, 70, 90]))]
    for _ in range(draw(st.sampled_from([0, 0, 1, 2]))):
        count = len(levels[0]) - 1
        cuts = sorted(draw(st.lists(st.integers(0, count), max_size=3)))
        levels.insert(0, torch.tensor([0, *cuts, count]))
        lengths.insert(0, draw(st.integers(0, 5)))
    return levels, lengths


def random_array(shape, dtype=torch.float32, layout="contiguous", seed=0):
    generator = torch.Generator().manual_seed(seed)
    array = torch.randn(shape, generator=generator)
    array = (array if dtype.is_floating_point else (array * 30).abs()).to(dtype)
    if layout == "wider":
        return torch.cat([array, array], -1)[..., : shape[-1]]
    return torch.stack([array, array], -1)[..., 0] if layout == "stepped" else array


def places(levels, lengths):
    """The rows that the padded form keeps, and their indices in it."""
    paths = {sequence: (sequence,) for sequence in range(len(levels[0]) - 1)}
    for level, length in zip(levels, lengths, strict=True):
        starts = level.tolist()
        paths = {
            child: (*path, step)
            for parent, path in paths.items()
            for step, child in enumerate(range(starts[parent], starts[parent + 1])[:length])
        }
    indices = torch.tensor(list(paths.values()), dtype=torch.int64).reshape(-1, len(levels) + 1)
    return torch.tensor(list(paths), dtype=torch.int64), indices.unbind(1)


def to_padded(values, levels, lengths, padding=0):
    rows, indices = places(levels, lengths)
    out = torch.full((len(levels[0]) - 1, *lengths, *values.shape[1:]), padding, dtype=values.dtype)
    return out.index_put(indices, values[rows]) if len(rows) else out + values[:0].sum().to(out.dtype)


def to_jagged(dense, levels):
    rows, indices = places(levels, dense.shape[1 : len(levels) + 1])
    out = dense.new_zeros((int(levels[-1][-1]), *dense.shape[len(levels) + 1 :]))
    return out.index_put((rows,), dense[indices]) if len(rows) else out + dense[:0].sum().to(out.dtype)


def softmax(values, offsets):
    return torch.cat([values[:0], *(part.softmax(0) for part in values.split(offsets.diff().tolist()))])


def index_select(values, offsets, indices):
    starts = offsets.tolist()
    return torch.cat([values[:0], *(values[starts[index] : starts[index + 1]] for index in indices)])


def with_gradients(function, *arguments, dtype=None):
    """The result and the gradients of a fixed random projection of it, computed in `dtype` if that is given."""
    rounded = arguments[0].dtype
    arguments = [argument.detach().to(dtype or rounded).requires_grad_() for argument in arguments]
    out = function(*arguments)
    return [out, *torch.autograd.grad(out, arguments, random_array(out.shape, rounded, seed=1).to(out.dtype))]


def reduce(values, offsets, mode):
    """torch's `max` takes a NaN for the largest, and the first of equals."""
    function = {"sum": lambda x: x.sum(0), "mean": lambda x: x.mean(0), "max": lambda x: x.max(0).values}[mode]
    pieces = [values[:0], *values.split(offsets.diff().tolist())] if len(offsets) > 1 else [values]
    return torch.stack([function(piece) if len(piece) else piece.sum(0) for piece in pieces])[1:]


def repeat(rows, offsets):
    return rows.repeat_interleave(offsets.diff(), 0)


def positions(offsets):
    return torch.tensor([at for length in offsets.diff().tolist() for at in range(length)], dtype=offsets.dtype)
