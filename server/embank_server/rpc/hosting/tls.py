"""Rereads the TLS files, so that a certificate is renewed without a restart."""

import logging
import ssl

from embank_server.errors import CannotServe
from embank_server.settings import TlsFiles
from embank_server.transport.interface import Pems

log = logging.getLogger(__name__)


class Certificates:
    def __init__(self, files: TlsFiles) -> None:
        self._files = files
        self._seen = self._in_use = _read(files)
        _check(files)

    def current(self) -> Pems:
        """The newest contents that are usable. A transport asks before every handshake."""
        try:
            contents = _read(self._files)
            if contents != self._seen:
                self._seen = contents
                _check(self._files)
                self._in_use = contents
                log.info("using the renewed certificate in %s", self._files.cert)
        except CannotServe as error:  # Such as a new certificate whose key is not yet written.
            log.warning("%s; keeping the certificate in use", error)
        return self._in_use


def _read(files: TlsFiles) -> Pems:
    try:
        client_ca = files.client_ca.read_bytes() if files.client_ca else None
        return files.key.read_bytes(), files.cert.read_bytes(), client_ca
    except OSError as error:
        raise CannotServe(f"cannot read {error.filename}: {error.strerror}") from None


def _check(files: TlsFiles) -> None:
    """A transport would take bad files, and fail every handshake."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    what = f"{files.cert} and {files.key} are not a PEM certificate and its unencrypted key"
    try:
        context.load_cert_chain(files.cert, files.key, password="")
        if files.client_ca is not None:
            what = f"{files.client_ca} holds no PEM certificate"
            context.load_verify_locations(files.client_ca)
    except OSError as error:
        raise CannotServe(f"{what} ({getattr(error, 'reason', None) or 'unreadable'})") from None
