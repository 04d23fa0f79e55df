"""Seeded damage to bytes and to JSON."""

import copy


def flip(data, bit):
    changed = bytearray(data)
    changed[bit // 8] ^= 1 << bit % 8
    return bytes(changed)


def mutated(value, generator):
    """One entry, at any depth, is replaced or dropped."""
    if not isinstance(value, dict | list) or not value or generator.random() < 0.1:
        odd = [None, -1, 0, 1, 2**70, 2**61, 1.5, "", "x", [], {}, [[]], {"tensor": "y"}, True]
        return generator.choice(odd)
    value = copy.copy(value)
    key = generator.choice(list(value) if isinstance(value, dict) else range(len(value)))
    value[key] = mutated(value[key], generator)
    if generator.random() < 0.05:
        del value[key]
    return value
