"""Seeded damage to bytes, for fuzzing decoders."""


def damage(raw, rng):
    """Flip a bit, or cut, drop, repeat, overwrite or insert a stretch. The result differs."""
    while True:
        start = rng.randrange(len(raw) + 1)
        end = min(len(raw), start + rng.choice([1, 2, 4, 32, 200]))
        head, middle, tail = raw[:start], raw[start:end], raw[end:]
        flipped = bytes(byte ^ 1 << rng.randrange(8) for byte in middle[:1]) + middle[1:]
        damaged = rng.choice(
            [
                head + flipped + tail,
                head,
                head + tail,
                head + middle * 2 + tail,
                head + rng.randbytes(len(middle)) + tail,
                head + b"\xff" * len(middle) + tail,
                head + rng.randbytes(3) + middle + tail,
            ]
        )
        if damaged != raw:
            return damaged
