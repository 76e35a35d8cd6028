"""Turns the report of `pip install --dry-run`, on standard input, into constraints.txt."""

import json
import re
import sys

print("# What the dependency groups of pyproject.toml bring with them. Made by `make constraints`.")
packages = [each["metadata"] for each in json.load(sys.stdin)["install"] if not each["requested"]]
versions = {re.sub(r"[-_.]+", "-", each["name"]).lower(): each["version"] for each in packages}
for name, version in sorted(versions.items()):
    print(f"{name}=={version}")
