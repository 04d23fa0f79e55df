"""Seeded random layouts: even, uneven, empty, strided, ragged and pending."""

import math

import shardwright as sw


def _factor(generator, extent, axes, mesh):
    if not axes or generator.random() < 0.5:
        return sw.Factor(extent, axes)
    sizes = [0] * math.prod(map(mesh.size, axes))
    for _ in range(extent):
        sizes[generator.randrange(len(sizes))] += 1
    return sw.Factor(axes=axes, sizes=sizes)


def random_layout(generator, mesh, shape, reductions=("sum", "avg", "max")):
    splits = [[] for _ in range(2 * len(shape))]
    pending, ragged = [], None
    for axis in generator.sample(range(mesh.ndim), mesh.ndim):
        use = generator.choice(["split"] * 4 + ["pending", "ragged", "replicate"])
        if use == "split" and shape:
            generator.choice(splits).append(axis)
        elif use == "pending" and reductions:
            pending.append((generator.choice(reductions), axis))
        elif use == "ragged" and shape and not ragged:
            units = [generator.randrange(4) for _ in range(mesh.size(axis))]
            units[generator.randrange(len(units))] += 1
            ragged = axis, sw.RaggedShard(range(generator.randint(1, len(shape))), units)
    dims = []
    for dim, extent in enumerate(shape):
        major = 2 if extent % 2 == 0 else 1
        dims.append(
            (
                _factor(generator, major, splits[2 * dim], mesh),
                _factor(generator, extent // major, splits[2 * dim + 1], mesh),
            )
        )
    return sw.Layout(*dims, pending=pending, ragged=ragged)
