"""What a user's tensor is in training, as far as its name and its domain tell."""

import re

from oracle.spec.domains import Domain, Interval
from oracle.spec.op import Role


def role_of(name: str, domain: Domain) -> Role:
    """The role of a tensor of this `name` and `domain` that is not its function's first."""
    if not isinstance(domain, Interval) or domain.hard or re.search("target|label|teacher|true|^y$", name):
        return Role.LABEL
    return Role.CONSTANT if re.search("mask|^ref|^old|advantage|^returns$", name) else Role.TRAINED
