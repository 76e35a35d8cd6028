"""Coverage-guided fuzzing with atheris, in one process and under the guards: `make fuzz`.

`python -m tests.server.fuzz.guided requests|store [libFuzzer's flags] [a saved input]`.
The first byte of an input chooses the RPC or the file.
"""

import contextlib
import random
import sys
import tempfile
from pathlib import Path

import atheris
import numpy as np
from google.protobuf.message import DecodeError

from tests.server.fuzz import guards

# isort: split
from embank.protobuf import wire
from embank.v1.lookup_pb2 import LookupResponse, LookupStreamResponse
from embank_kernels import checks
from embank_server.engine.devices.cpu import CpuDevice
from embank_server.engine.following.loader import Loader
from embank_server.engine.tables.snapshot import Snapshot
from embank_server.errors import Refusal
from embank_server.limits import Limits
from embank_server.rpc import decoding, tables, transforms
from embank_server.rpc.decoding import parse_lookup
from embank_server.rpc.hosting.methods import REQUEST_TYPES
from embank_server.rpc.in_place import Request
from embank_server.store.errors import GenerationMismatch, InvalidInput, TableNotFound
from embank_server.store.log.edits import encode_edits
from embank_server.store.reader import Store
from embank_server.transport.interface import Kind
from harness.stepping import Stepper
from tests.server.fuzz import seeds
from tests.server.fuzz.forgeries import Forger, mutate_content, refusal_of
from tests.server.fuzz.mutants import mutant

LIMITS = Limits(max_reply_bytes=guards.MAX_REPLY_BYTES)
REFUSALS = Refusal, DecodeError, InvalidInput, TableNotFound, GenerationMismatch
TRANSFORMS = transforms.DECODERS


class Requests:
    RPCS = "Lookup", "LookupStream", "Upsert", *TRANSFORMS

    def __init__(self, path):
        seeds.publish_tables(path)
        self._device, self._state = CpuDevice(), Store(path).state(1)
        loaded = Loader(self._device, [], None).load(self._state, self._state.tables, {})
        self._snapshot = Snapshot(1, loaded)
        rng = np.random.default_rng(0)
        self._stepper = Stepper(self._device, LIMITS)
        makers = seeds.UNARY | {"LookupStream": seeds.stream_message}
        self._good = [[makers[rpc](rng) for _ in range(100)] for rpc in self.RPCS]

    def corpus(self):
        for number, messages in enumerate(self._good):
            yield from (bytes([number]) + message.SerializeToString() for message in messages)

    def mutate(self, first, data, rng):
        message = type(self._good[first % len(self.RPCS)][0]).FromString(data)
        return mutant(message, rng)

    def run(self, first, data):
        with contextlib.suppress(*REFUSALS):
            match self.RPCS[first % len(self.RPCS)]:
                case "Lookup":
                    self._look_up(data)
                case "LookupStream":
                    [outcomes] = self._stepper.outcomes(self._snapshot, [data], Kind.BUNDLE)
                    _check(outcomes, LookupStreamResponse)
                case "Upsert":
                    encode_edits(tables._decode_upsert(data, LIMITS)[0], self._state)
                case rpc:
                    with contextlib.suppress(ValueError):  # How a transform refuses.
                        job = TRANSFORMS[rpc](Request(data, REQUEST_TYPES[rpc], len))
                        if job.result_bytes <= LIMITS.max_reply_bytes:
                            job.run()

    def _look_up(self, data):
        [[alone]] = self._stepper.outcomes(self._snapshot, [data])
        _check([alone], LookupResponse)
        if alone is None:
            decoding.usual_form(parse_lookup(data), LIMITS)
        elif isinstance(alone, bytes) and not parse_lookup(data).report_stage_times:
            assert self._stepper.outcomes(self._snapshot, [data] * 2) == [[alone]] * 2


def _check(outcomes, reply_type):
    for outcome in outcomes:
        if not isinstance(outcome, bytes):
            assert outcome is None or isinstance(outcome, REFUSALS), outcome
            continue
        try:
            reply_type.FromString(outcome)
        except DecodeError as error:
            raise AssertionError("the reply is no message") from error


class Files:
    """The first byte's top bit leaves the checksums wrong."""

    def __init__(self, path):
        self._forger = Forger(path)
        self._kinds = list(self._forger.paths)

    def corpus(self):
        for number, kind in enumerate(self._kinds):
            yield from (bytes([number + top]) + self._forger.content(kind) for top in (0, 128))

    def mutate(self, first, data, rng):
        return mutate_content(data, rng)

    def run(self, first, data):
        self._forger.forge(self._kinds[first % len(self._kinds)], data, sealed=first < 128)
        refusal_of(self._forger.store.path)


def instrument():
    """Function by function, since Numba cannot compile a kernel whose bytecode has been changed."""
    modules = [wire, checks]
    modules += [module for name, module in sys.modules.items() if name.startswith("embank_server.")]
    for module in modules:
        own = [v for v in vars(module).values() if getattr(v, "__module__", "") == module.__name__]
        methods = [each for kind in own if isinstance(kind, type) for each in vars(kind).values()]
        for function in own + methods:
            if type(function) is type(instrument):
                atheris.instrument_func(function)


def main():
    name, *arguments = sys.argv[1:]
    guards.install()
    with tempfile.TemporaryDirectory() as folder:
        target = {"requests": Requests, "store": Files}[name](Path(folder) / "store")
        corpus = Path(folder) / "corpus"
        corpus.mkdir()
        good = list(target.corpus())
        for number, data in enumerate(good):
            (corpus / str(number)).write_bytes(data)
            target.run(data[0], data[1:])  # Compiles, which libFuzzer would take for a hang.

        def mutate(data, most_bytes, seed):
            rng = random.Random(seed)
            if rng.random() < 0.5:  # libFuzzer drops the good inputs that add no coverage.
                data = rng.choice(good)
            if data and rng.random() < 0.7:
                with contextlib.suppress(DecodeError, ValueError):
                    return (data[:1] + target.mutate(data[0], data[1:], rng))[:most_bytes]
            return atheris.Mutate(data, most_bytes)

        instrument()
        if all(each.startswith("-") for each in arguments):
            arguments.append(str(corpus))
        atheris.Setup(
            [sys.argv[0], "-timeout=20", "-print_final_stats=1", *arguments],
            lambda data: data and target.run(data[0], data[1:]),
            custom_mutator=mutate,
        )
        atheris.Fuzz()


if __name__ == "__main__":
    main()
