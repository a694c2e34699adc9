"""Checking a Postgres URL. No message here quotes it, since a malformed one may have its password anywhere."""

import contextlib
import re
from urllib.parse import parse_qsl, quote, urlencode, urlsplit

from waypost.errors import ValidationError

_HOST = r"(\[[^\]]+\]|[^:,\[\]]*)(:\d{1,5})?"
_PLACE_PARAMETERS = ("host", "port", "dbname", "database", "user", "service", "search_path", "options")


class PostgresUrl:
    def __init__(self, text: str) -> None:
        parsed = _parse(text) if isinstance(text, str) else None
        if parsed is None:
            raise ValidationError(
                "The Postgres DSN is not understood. Write it as postgresql://user:password@host:5432/database, "
                "and percent-encode any @, /, ?, #, [ or ] in its parts, such as %40 for @."
            )
        self._base, place, self._parameters = parsed
        self.namespace = self._parameters.pop("namespace", None)
        self.table_prefix = self._parameters.pop("table_prefix", None)
        shown = {name: value for name, value in self._parameters.items() if name in _PLACE_PARAMETERS}
        self.label = _joined(f"postgresql://{place}", shown)

    def for_asyncpg(self) -> str:
        return _joined(self._base, self._parameters)


def _parse(text: str) -> tuple[str, str, dict[str, str]] | None:
    """The URL before its query, where that points without the password, and the query."""
    with contextlib.suppress(ValueError):
        parts = urlsplit(text)
        login, at, hosts = parts.netloc.rpartition("@")
        if (
            text.startswith(("postgresql://", "postgres://"))
            and text.count("@") == len(at)
            and not re.search(r"[#\0]", text)
            and re.fullmatch(rf"{_HOST}(,{_HOST})*", hosts)
        ):
            query = dict(parse_qsl(parts.query, keep_blank_values=True, strict_parsing=True))
            return text.partition("?")[0], f"{login.partition(':')[0]}{at}{hosts}{parts.path}", query
    return None


def _joined(base: str, parameters: dict[str, str]) -> str:
    return f"{base}?{urlencode(parameters, safe='/', quote_via=quote)}" if parameters else base
