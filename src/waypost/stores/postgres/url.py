"""Taking a Postgres URL apart, by libpq's rules. No message quotes it: a malformed one has its password anywhere."""

import re
from urllib.parse import quote, unquote, unquote_plus, urlencode

from waypost.errors import ValidationError
from waypost.stores.postgres.parameters import LIBPQ_PARAMETERS, ConnectOptions

_HOST = r"(?:\[[^\]@/]+\]|[^:,\[\]@/?#]*)(?::\d{0,5})?"
_URL = re.compile(
    rf"""(?i:postgres(?:ql)?(?:\+\w+)?)://  # SQLAlchemy names a driver after the plus.
    (?:(?P<user>[^:@/?]*)(?::(?!\d*\?\w+=)(?P<password>[^@/]*))?@)?  # Not a port and a query that has an @.
    (?P<hosts>{_HOST}(?:,{_HOST})*)
    (?P<path>/[^?@]*)?
    (?:\?(?P<query>.*))?""",
    re.VERBOSE,
)
_UNSENDABLE = re.compile(r"[\x00\ud800-\udfff]")  # The latter stand for bytes of a variable that are not UTF-8.
_PLACE_PARAMETERS = ("host", "hostaddr", "port", "dbname", "database", "user", "service")
_SCHEMA_PARAMETERS = ("search_path", "schema", "options")


class PostgresUrl:
    def __init__(self, text: str) -> None:
        parts = _URL.fullmatch(text) if isinstance(text, str) and not _UNSENDABLE.search(unquote(text)) else None
        if parts is None:
            raise _not_understood()
        query = dict(_parameter(pair) for pair in (parts["query"] or "").split("&") if pair)
        self.namespace = query.pop("namespace", None)
        self.table_prefix = query.pop("table_prefix", None)
        self.options = ConnectOptions(_before_query(parts) | {name: value for name, value in query.items() if value})

        shown = {name: value for name, value in query.items() if name in _PLACE_PARAMETERS + _SCHEMA_PARAMETERS}
        user = "" if parts["user"] is None else f"{parts['user']}@"
        self.label = f"postgresql://{user}{parts['hosts']}{parts['path'] or ''}"
        if shown:
            self.label += f"?{urlencode(shown, safe='/', quote_via=quote)}"


def _before_query(parts: re.Match[str]) -> dict[str, str]:
    """The login, hosts and database as the parameters that they stand for. The query may override them."""
    hosts, ports = [], []
    for place in parts["hosts"].split(","):
        host, _, port = place.rpartition(":") if re.search(r":\d*\Z", place) else (place, "", "")
        hosts.append(host.strip("[]"))
        ports.append(port)
    found = {"user": parts["user"], "password": parts["password"], "host": ",".join(hosts), "port": ",".join(ports)}
    found["dbname"] = (parts["path"] or "")[1:]
    return {name: unquote(value) for name, value in found.items() if value}


def _parameter(pair: str) -> tuple[str, str]:
    name, equals, value = pair.partition("=")
    name = unquote(name)
    # Elsewhere, an @ suggests a password whose / or ? has cut the login short.
    if not equals or not re.fullmatch(r"[\w.-]+", name) or ("@" in value and name not in LIBPQ_PARAMETERS):
        raise _not_understood()
    # To libpq a plus is a plus, as a password needs. Libraries that write `options` mean a space by it.
    return name, unquote(value) if name in LIBPQ_PARAMETERS and name != "options" else unquote_plus(value)


def _not_understood() -> ValidationError:
    return ValidationError(
        "The Postgres DSN is not understood. Write it as postgresql://user:password@host:5432/database, "
        "and percent-encode any @, / or ? in its parts, such as %40 for @."
    )
