"""What a model's tables are called. `import`, `Publisher` and `offload` all name them here.

The rule reads nothing but state dict keys, since those are all that a checkpoint has.
"""

import re
from collections import Counter
from collections.abc import Iterable

# Where wrappers keep their model: DDP and DataParallel, torch.compile, activation checkpointing,
# FSDP, and TorchRec's DistributedModelParallel.
_WRAPPED = {
    "module",
    "_orig_mod",
    "_checkpoint_wrapped_module",
    "_fsdp_wrapped_module",
    "_dmp_wrapped_module",
}
TORCHREC_WEIGHT = re.compile(
    r"(?P<module>(?:.*\.)?)(?:embedding_bags|embeddings)\.(?P<table>[^.]+)\.weight"
)


def unwrapped_key(key: str) -> str:
    """The key without any wrapper: "module._orig_mod.items.weight" gives "items.weight"."""
    *modules, last = key.split(".")
    return ".".join([*(name for name in modules if name not in _WRAPPED), last])


def torchrec_name(key: str) -> str | None:
    """The table's name in a key like TorchRec's: "ebc.embedding_bags.items.weight" has "items"."""
    match = TORCHREC_WEIGHT.fullmatch(unwrapped_key(key))
    return match["table"] if match else None


def table_names(keys: Iterable[str]) -> dict[str, str]:
    """The name of the table under each of a model's keys.

    That is its TorchRec name, or else its unwrapped key. Keys that would share a name take the
    next longer one, so pass all the model's keys and not only those of the tables wanted.
    """
    names = {key: torchrec_name(key) or unwrapped_key(key) for key in keys}
    for longer in unwrapped_key, str:
        uses = Counter(names.values())
        names = {key: name if uses[name] == 1 else longer(key) for key, name in names.items()}
    return names
