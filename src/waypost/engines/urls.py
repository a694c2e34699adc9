"""An engine's URL: where the engine is, and the options that its callers and workers share."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Annotated, Self
from urllib.parse import SplitResult, parse_qsl, urlencode, urlsplit

import msgspec

from waypost.errors import ValidationError, WorkflowEngineError
from waypost.stores.urls import without_passwords

DEFAULT_QUEUE = "waypost"
DEFAULT_CONCURRENCY = 100

# What follows the engine's name in a scheme, and the protocol that it stands for.
_SCHEMES = {
    "temporal": "temporal",
    "dbos+postgresql": "postgresql",
    "dbos+sqlite": "sqlite",
    "restate": "http",
    "restate+https": "https",
    "prefect": "http",
    "prefect+https": "https",
}


class Options(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    # A name that all four engines accept: of a task queue, a queue, a service and a deployment.
    queue: Annotated[str, msgspec.Meta(pattern=r"^[A-Za-z][A-Za-z0-9_-]{0,62}\Z")] = DEFAULT_QUEUE
    concurrency: Annotated[int, msgspec.Meta(ge=1, le=100_000)] = DEFAULT_CONCURRENCY
    worker_timeout_ms: Annotated[int, msgspec.Meta(ge=3000, le=86_400_000)] = 30_000


class RestateOptions(Options, frozen=True):
    admin: str | None = None
    listen: str = "127.0.0.1:9080"
    advertise: str | None = None
    identity_key: str | None = None


@dataclass(frozen=True)
class EngineUrl:
    engine: str
    options: Options
    parts: SplitResult = field(repr=False)  # As the engine's own client wants them, password included.

    @classmethod
    def parse(cls, url: str, engine: str | None = None) -> Self:
        """No error repeats the URL, since in a malformed one the password could be anywhere."""
        schemes = [scheme for scheme in _SCHEMES if scheme.startswith(engine or "")]
        scheme, separator, _ = str(url).partition("://")
        if not separator or scheme not in schemes:
            raise ValidationError(f"The engine's URL must start with one of: {'://, '.join(schemes)}://")
        parts = _split(url)._replace(scheme=_SCHEMES[scheme])
        engine = scheme.partition("+")[0]
        kind = RestateOptions if engine == "restate" else Options
        query = dict(parse_qsl(parts.query, keep_blank_values=True))
        # The rest of a Postgres URL's query, such as sslmode, is the driver's.
        theirs = {
            name: query.pop(name)
            for name in list(query)
            if parts.scheme == "postgresql" and name not in kind.__struct_fields__
        }
        try:
            options = msgspec.convert(query, kind, strict=False)
        except msgspec.ValidationError as error:
            known = ", ".join(kind.__struct_fields__)
            raise ValidationError(f"The {engine} URL has a bad option: {error}. It takes {known}.") from None
        return cls(engine, options, parts._replace(query=urlencode(theirs)))

    def __str__(self) -> str:
        path = self.parts.path[1:] if self.parts.scheme == "sqlite" else self.parts.path
        return f"{self.engine} at {self.host}{path}"

    @property
    def host(self) -> str:
        """With its port, and without credentials."""
        return self.parts.netloc.rpartition("@")[2]

    @property
    def target(self) -> str:
        """For the engine's client alone: it has the password."""
        scheme, netloc, path, query, _ = self.parts
        return f"{scheme}://{netloc}{path}{'?' if query else ''}{query}"

    def failure(self, cause: object) -> WorkflowEngineError:
        text = str(cause).strip().partition("\n")[0].rstrip(".") or type(cause).__name__
        text = without_passwords(text, self.target)
        return WorkflowEngineError(
            f"Cannot use {self}: {text}. Check that it is up, and that a worker has been started "
            f"for the queue {self.options.queue!r}; then try again."
        )

    @contextlib.contextmanager
    def reporting(self, *faults: type[Exception]) -> Iterator[None]:
        """Turn the faults of the engine's client into Waypost's own error."""
        try:
            yield
        except faults as fault:
            raise self.failure(fault) from None


def _split(url: str) -> SplitResult:
    with contextlib.suppress(ValueError):
        parts = urlsplit(url)
        spilled = parts.netloc and "@" in parts.path + parts.query
        if parts.port != 0 and not spilled and not parts.fragment and url.isprintable():
            return parts
    raise ValidationError(
        "The engine's URL is malformed. Check its port, and percent-encode any of / ? # @ in a password."
    )
