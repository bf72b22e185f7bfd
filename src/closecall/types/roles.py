"""The two sides of a comparison. Whatever comes in twos has the reference first."""

REFERENCE, CANDIDATE = 0, 1
ROLES = ("reference", "candidate")
