"""What a failed request to S3 means: whether to try again, and whether it may have taken effect.

That rests on the error's type, the HTTP status and S3's error code, never on a name or a message.
"""

import re
from dataclasses import dataclass

from botocore import exceptions as botocore
from obstore.exceptions import BaseError

from embank_server.store.layout import Url

ERRORS = BaseError, OSError, botocore.BotoCoreError, botocore.ClientError

# One key of a bulk delete fails with a code alone.
_STATUS_OF_CODE = {"AccessDenied": 403, "InternalError": 500, "SlowDown": 503}
_RUST_STRING = re.compile(r'"((?:[^"\\]|\\.)*)"')


@dataclass(frozen=True)
class Failure:
    message: str
    status: int = 0  # Without an answer, 0.
    code: str = ""
    is_broken: bool = False  # The connection failed, or the answer was garbled.
    was_sent: bool = True

    @property
    def is_missing(self) -> bool:
        return self.status == 404 and self.code != "NoSuchBucket"

    @property
    def may_pass(self) -> bool:
        is_busy = self.status in (408, 409, 429) or (self.status >= 500 and self.status != 501)
        return self.is_broken or is_busy or self.code == "RequestTimeout"

    @property
    def is_doubtful(self) -> bool:
        """Whether a write can have been carried out all the same."""
        is_refused = 300 <= self.status < 500 or self.status == 501 or self.code == "SlowDown"
        return self.was_sent and not is_refused

    def explain(self, url: Url, patience_s: float) -> str:
        told = f"HTTP {self.status} {self.code} {self.message}" if self.status else self.message
        told = " ".join(told.split())[:400]
        if self.code == "NoSuchBucket":
            return f"there is no bucket {url.bucket!r}; make it first, or check AWS_ENDPOINT_URL"
        if self.status == 301 or self.code == "AuthorizationHeaderMalformed":
            return f"bucket {url.bucket!r} is in another region ({told}); set AWS_REGION"
        if self.status in (401, 403) or self.code in ("ExpiredToken", "InvalidToken"):
            return (
                f"access to {url} is refused ({told}); check the credentials, such as "
                "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, and what their policy allows"
            )
        if self.status == 501:
            return f"the server of {url} lacks something, such as conditional writes ({told})"
        if self.status in (429, 503):
            return f"the server of {url} has been too busy for {patience_s:g} s ({told})"
        return f"a request for {url} failed ({told})"


def failure_of(error: Exception) -> Failure:
    """For one of `ERRORS`."""
    match error:
        case botocore.ClientError(response=response):
            told, status = response.get("Error", {}), response["ResponseMetadata"]["HTTPStatusCode"]
            return Failure(told.get("Message") or "", status, told.get("Code") or "")
        case botocore.ConnectionError() | botocore.CredentialRetrievalError():
            return Failure(str(error), is_broken=True, was_sent=False)
        case botocore.HTTPClientError():
            return Failure(str(error), is_broken=True)
        case botocore.NoCredentialsError():
            cause = "no credentials were found; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
            return Failure(cause, was_sent=False)
        case botocore.BotoCoreError():
            return Failure(str(error), was_sent=False)
    return _from_obstore(error)


def _from_obstore(error: Exception) -> Failure:
    """Most of its errors have one class, but their text ends with the Rust value, a field a line.

    All that came from outside is in a string or a URL there, and neither can start a line.
    """
    summary, found, value = str(error).rpartition("\n\nDebug source")
    message = summary if found else str(error)

    def field(pattern: str) -> str:
        return match[1] if (match := re.search(rf"^ *{pattern}", value, re.MULTILINE)) else ""

    if status := field(r"status: (\d{3}),$"):
        body = field(rf"body: (?:Some\(\s*)?{_RUST_STRING.pattern}")
        code, message = _element("Code", body), _element("Message", body) or message
        if status == "200" and (code or "</DeleteResult>" not in body):
            return Failure(message, _STATUS_OF_CODE.get(code, 400 if code else 500), code)
        return Failure(message if code else "", int(status), code)
    if field(r"inner: (BareRedirect),$"):
        return Failure("a redirect", 301)
    if field(r"source: (DeleteFailed) \{$"):
        code, message = (field(f"{name}: {_RUST_STRING.pattern}") for name in ("code", "message"))
        return Failure(message, _STATUS_OF_CODE.get(code, 400), code)
    is_broken = bool(field(r"(?:source: )?(HttpError|Invalid\w+Response) \{$"))
    return Failure(message, is_broken=is_broken, was_sent=not field(r"kind: (Connect),$"))


def _element(name: str, xml: str) -> str:
    """The first, since S3 puts the code and the message before the key that it repeats."""
    return match[1] if (match := re.search(rf"<{name}>([^<]*)</{name}>", xml)) else ""
