"""The step on one device in this process, with a transport that takes the memory it is lent."""

import ctypes

import numpy as np

from embank.inputs.features import schema_of
from embank.protobuf.wire import encode_tensor
from embank.v1 import lookup_pb2 as pb
from embank_server.engine.following.loader import Loader, NewErasures
from embank_server.engine.tables.snapshot import Snapshot
from embank_server.errors import Refusal
from embank_server.limits import Limits
from embank_server.store.reader import Store
from embank_server.transport import interface
from embank_server.transport.inbox import ObjectBatch
from harness.stepping import Stepper


class BorrowingBatch(ObjectBatch):
    """Does what the native transport does with a loan. `loans` gets one for each lent reply."""

    def __init__(self, step, lookups, loans):
        super().__init__(step, lookups)
        self._loans, self._lent = loans, []

    def reserve(self, count, loan=None):
        addresses = self._step.replies["address"]
        for row in [] if loan is None else np.flatnonzero(loan[1 : 1 + count]):
            addresses[row] = loan[1 + row]
            loan[0] += 1
            self._lent.append((row, loan))
        return super().reserve(count)

    def settle(self):
        for row, loan in self._lent:
            message, size_bytes, _, address = self._step.replies[row].tolist()
            if size_bytes:
                self._lookups[message].send(ctypes.string_at(address, size_bytes))
            self._loans.append(loan)
        return super().settle()


class Served:
    """A store's tables on a device."""

    def __init__(self, device, store, **limits):
        self.device, self._store = device, Store(store)
        self._loader = Loader(device, [], None)
        self.loans = []
        self.reads_replies = True
        self._stepper = Stepper(device, Limits(**limits), self._new_batch)
        self.stages = self._stepper.step._stages
        self.snapshot = Snapshot(0, {})
        self.load()

    def _new_batch(self, step, lookups):
        return BorrowingBatch(step, lookups, self.loans)

    def load(self):
        state = self._store.state(self._store.head())
        tables = self._loader.load(state, state.tables, self.snapshot.tables)
        self.snapshot = Snapshot(state.version, tables)

    def follow(self, version):
        """Takes an upsert or an erasure."""
        commit = self._store.commit(version)
        change = (
            NewErasures.of(self._store.state(version), version - 1) if commit.erasure else commit
        )
        changed = self._loader.apply(change, self.snapshot.tables)
        self.snapshot = self.snapshot.upserted(version, changed)

    def answers(self, requests, snapshot=None, kind=interface.Kind.UNARY):
        """Each request's reply or error, from one batch."""
        while self.reads_replies and self.loans:
            self.loans.pop()[0] -= 1
        outcomes = self._stepper.outcomes(snapshot or self.snapshot, requests, kind)
        for [outcome] in outcomes:
            if not isinstance(outcome, bytes | Refusal):
                raise outcome
        return [outcome for [outcome] in outcomes]


def request_of(features, bags, weights=None, report_missing=False, index=np.int64, **fields):
    """Its schema, and its bytes."""
    schema = schema_of(features).reporting_missing if report_missing else schema_of(features)
    every = [bag for feature in features for bag in bags[feature.name]]
    ids = np.array([id for bag in every for id in bag], np.int64)
    factors = [w for each in (weights or {}).values() for bag in each for w in bag]
    request = pb.LookupRequest(
        batch_size=schema.batch_size(len(every)),
        ids=encode_tensor(ids.astype(index) if (ids.astype(index) == ids).all() else ids),
        lengths=encode_tensor(np.array([len(bag) for bag in every], index)),
        weights=encode_tensor(np.array(factors, np.float32)),
        **fields,
    )
    return schema, schema.field + request.SerializeToString()
