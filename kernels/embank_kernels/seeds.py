"""How a seed becomes the key of the generator behind stochastic rounding."""

_MASK = 2**64 - 1
GAMMA, FIRST_FACTOR, SECOND_FACTOR = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB


def generator_key(seed: int) -> tuple[int, int]:
    """The two 32-bit halves of SplitMix64's first output, so that nearby seeds are unrelated."""
    mixed = (seed + GAMMA) & _MASK
    mixed = (mixed ^ mixed >> 30) * FIRST_FACTOR & _MASK
    mixed = (mixed ^ mixed >> 27) * SECOND_FACTOR & _MASK
    mixed ^= mixed >> 31
    return mixed & 0xFFFFFFFF, mixed >> 32
