"""Random views that apply alike to our tensors and to PyTorch's."""

import math


def random_step(generator, shape):
    """A function from a tensor of this shape to a view of it."""
    rank = len(shape)
    pick = generator.randrange

    def index_part(size):
        if size and pick(4) == 0:
            return pick(-size, size)
        bounds = [generator.choice([None, None, pick(-size - 1, size + 2)]) for _ in range(2)]
        return slice(*bounds, generator.choice([1, 1, 1, 2, 3]))

    index = [index_part(size) for size in shape[: pick(rank + 1)]]
    index.insert(
        pick(len(index) + 1), generator.choice([None, None, ...]) if len(index) == rank else None
    )
    place = pick(-rank - 1, rank + 1)
    steps = [lambda t: t[tuple(index)]] * 3 + [lambda t: t.unsqueeze(place), lambda t: t.squeeze()]
    if rank:
        order, a, b = generator.sample(range(rank), rank), pick(-rank, rank), pick(rank)
        start = pick(shape[a] + 1)
        length, pieces, shift = pick(shape[a] - start + 1), 1 + pick(3), pick(-2, 3)
        steps += [lambda t: t.permute(order)] * 2
        steps += [lambda t: t.transpose(a, b), lambda t: t.narrow(a, start, length)]
        steps += [lambda t: t.chunk(pieces, b)[-1], lambda t: t.split(pieces + 2, b)[0]]
        if a % rank != b:
            steps.append(lambda t: t.diagonal(shift, a, b))
    return generator.choice(steps)


def random_views(generator, *tensors):
    """The same chain of views of each tensor."""
    for _ in range(generator.randrange(4)):
        step = random_step(generator, tuple(tensors[0].shape))
        tensors = [step(tensor) for tensor in tensors]
    return tensors


def scattered(generator, shape):
    """The size of a flat tensor, and a function that views it with `shape` in a random layout."""
    order = generator.sample(range(len(shape)), len(shape))
    steps = [generator.choice([1, 1, 1, 2]) for _ in shape]
    margins = [generator.choice([0, 0, 1, 3]) for _ in shape]
    outer = [shape[d] * steps[d] + margins[d] for d in order]
    offset = generator.choice([0, 0, 1, 3, 16])
    index = tuple(slice(margin, None, step) for margin, step in zip(margins, steps, strict=True))
    back = [order.index(d) for d in range(len(shape))]
    return offset + math.prod(outer), lambda flat: flat[offset:].view(outer).permute(back)[index]
