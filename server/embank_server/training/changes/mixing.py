"""The constants of a fingerprint. They are odd, and fit an int64, which every device has."""

SALT = 0x2545F4914F6CDD1D
FIRST_FACTOR = 0x3C79AC492BA7B653
SECOND_FACTOR = 0x1C69B3F74AC4AE35
