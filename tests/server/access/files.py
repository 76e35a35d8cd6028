"""Access files in which a caller's token is its name and "-secret"."""

import hashlib
import json


def digest(token):
    return hashlib.sha256(token.encode()).hexdigest()


def caller(name, **keys):
    own = [f"{name}/*"]
    table = {"name": name, "token_sha256": [digest(f"{name}-secret")], "read": own, "write": own}
    lines = (f"{key} = {json.dumps(value)}\n" for key, value in (table | keys).items())
    return "[[caller]]\n" + "".join(lines)


def replace(path, *parts):
    (draft := path.with_suffix(".new")).write_text("".join(parts))
    draft.replace(path)
    return path
