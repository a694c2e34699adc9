"""What a Postgres URL's parameters mean for asyncpg.

asyncpg knows only some of libpq's parameters, and sends the others to the server, which refuses them. So each is
translated here; or dropped, if it is only a preference; or refused, if it asks for protection that asyncpg lacks.
"""

import os
import socket
import ssl
from collections.abc import Callable
from typing import Any, TypeVar
from urllib.parse import quote, urlencode

from waypost.errors import ValidationError

T = TypeVar("T")

_SSL_MODES = ("disable", "allow", "prefer", "require", "verify-ca", "verify-full")
_TRUE, _FALSE = ("1", "true", "on", "yes"), ("0", "false", "off", "no")

# asyncpg reads these from a URL itself.
_NATIVE = {
    *("host", "port", "user", "password", "passfile", "dbname", "service", "options", "application_name"),
    *("sslmode", "sslrootcert", "sslcert", "sslkey", "sslpassword", "sslcrl", "sslnegotiation"),
    *("ssl_min_protocol_version", "ssl_max_protocol_version", "target_session_attrs", "krbsrvname", "gsslib"),
}
# Protection that asyncpg cannot give, each with the values that do not ask for it.
_UNSUPPORTED = {
    "gssencmode": ("disable", "prefer"),
    "require_auth": (),
    "requirepeer": (),
    "sslcertmode": ("allow",),
    "sslcrldir": (),
    "sslsni": ("1",),
    "min_protocol_version": ("3.0",),
    "replication": _FALSE,
    **dict.fromkeys(("oauth_issuer", "oauth_client_id", "oauth_client_secret", "oauth_scope"), ()),
    **dict.fromkeys(("scram_client_key", "scram_server_key"), ()),
}
# Preferences of libpq (the connection is always in UTF-8), and hints for the pools of Prisma and Supabase.
_IGNORED = {
    *("client_encoding", "sslcompression", "sslkeylogfile", "gssdelegation", "max_protocol_version"),
    *("connection_limit", "pool_timeout", "socket_timeout", "supa"),
}
# The socket option for each of libpq's parameters. macOS has a name of its own for the first.
_TCP_OPTIONS = {
    "keepalives_idle": ("TCP_KEEPIDLE", "TCP_KEEPALIVE"),
    "keepalives_interval": ("TCP_KEEPINTVL",),
    "keepalives_count": ("TCP_KEEPCNT",),
    "tcp_user_timeout": ("TCP_USER_TIMEOUT",),
}
_SYNONYMS = {
    "database": "dbname",
    "timeout": "connect_timeout",
    "fallback_application_name": "application_name",
    "prepared_statement_cache_size": "statement_cache_size",
}
# asyncpg takes these only as arguments, of `connect` and of `create_pool`. Each has its type and its least value.
_Limits = dict[str, tuple[type[float], float]]
_CONNECT_ARGUMENTS: _Limits = {
    "command_timeout": (float, 0.001),
    "statement_cache_size": (int, 0),
    "max_cached_statement_lifetime": (float, 0),
    "max_cacheable_statement_size": (int, 0),
}
_POOL_ARGUMENTS: _Limits = {
    "min_size": (int, 0),
    "max_size": (int, 1),
    "max_queries": (int, 1),
    "max_inactive_connection_lifetime": (float, 0),
}
# libpq's variables for what is decided here. asyncpg reads those of the other parameters.
_VARIABLES = {
    "hostaddr": "PGHOSTADDR",
    "connect_timeout": "PGCONNECT_TIMEOUT",
    "channel_binding": "PGCHANNELBINDING",
    "gssencmode": "PGGSSENCMODE",
    "require_auth": "PGREQUIREAUTH",
    "requirepeer": "PGREQUIREPEER",
    "sslcertmode": "PGSSLCERTMODE",
    "sslcrldir": "PGSSLCRLDIR",
}

LIBPQ_PARAMETERS = {*_NATIVE, *_UNSUPPORTED, *_TCP_OPTIONS, *_VARIABLES, "fallback_application_name", "servicefile"}


class ConnectOptions:
    """Each step takes its parameters out of those given. What is left is asyncpg's own, or a setting for the server."""

    def __init__(self, parameters: dict[str, str]) -> None:
        self._left = left = {name: value for name, value in parameters.items() if name not in _IGNORED}
        for synonym, name in _SYNONYMS.items():
            if synonym in left:
                left.setdefault(name, left.pop(synonym))
        for name, variable in _VARIABLES.items():
            if value := os.environ.get(variable):
                left.setdefault(name, value)
        for name, harmless in _UNSUPPORTED.items():
            if name in left and left.pop(name) not in harmless:
                raise _refused(name, "asks for something that asyncpg, which Waypost connects with, cannot do")
        if (schema := left.pop("schema", "public")) != "public":  # Prisma's.
            left.setdefault("search_path", '"{}"'.format(schema.replace('"', '""')))

        self.timeout = self._number("connect_timeout", float)  # For each host. Zero or less means no limit.
        self.pooled = self._choice("pgbouncer", _TRUE + _FALSE) in _TRUE
        self.shuffles = self._choice("load_balance_hosts", ("disable", "random")) == "random"
        self.session_kind = left.pop("target_session_attrs", None)
        self.pool_arguments = self._arguments(_POOL_ARGUMENTS)
        self.arguments = self._arguments(_CONNECT_ARGUMENTS)
        if "servicefile" in left:
            self.arguments["servicefile"] = left.pop("servicefile")
        self.socket_options = self._socket_options()
        self.binds_channel = self._choice("channel_binding", ("disable", "prefer", "require")) == "require"
        self._uses_system_roots = self._settle_tls()
        self.addresses = self._addresses()

    def dsn(self, address: dict[str, str]) -> str:
        return f"postgresql://?{urlencode(self._left | address, quote_via=quote)}"

    def tls_context(self) -> ssl.SSLContext | None:
        """asyncpg makes its own, except to trust the system's authorities, which its URLs have no word for."""
        if not self._uses_system_roots:
            return None
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.load_default_certs()
        context.set_alpn_protocols(["postgresql"])
        if revoked := self._setting("sslcrl") or _home_file("root.crl"):
            context.load_verify_locations(revoked)
            context.verify_flags |= ssl.VERIFY_CRL_CHECK_CHAIN
        if certificate := self._setting("sslcert") or _home_file("postgresql.crt"):
            key = self._setting("sslkey") or _home_file("postgresql.key")
            context.load_cert_chain(certificate, key, self._left.get("sslpassword", ""))
        for name, attribute in ("min", "minimum_version"), ("max", "maximum_version"):
            if version := self._setting(f"ssl_{name}_protocol_version"):
                if version.replace(".", "_") not in ssl.TLSVersion.__members__:
                    raise ValueError(f"ssl_{name}_protocol_version must be a version such as TLSv1.3")
                setattr(context, attribute, ssl.TLSVersion[version.replace(".", "_")])
        return context

    def _settle_tls(self) -> bool:
        """Return whether the server's certificate is checked against the system's authorities."""
        left = self._left
        word = self._choice("ssl", _TRUE + _FALSE + _SSL_MODES)
        asked = [
            self._choice("sslmode", _SSL_MODES),
            "require" if word in _TRUE else "disable" if word in _FALSE else word,
            "require" if self._choice("requiressl", ("0", "1")) == "1" else None,
        ]
        if any(asked):  # Where they disagree, the strictest counts.
            left["sslmode"] = max(filter(None, asked), key=_SSL_MODES.index)
        if self._choice("direct_tls", _TRUE + _FALSE) in _TRUE:
            left["sslnegotiation"] = "direct"
        mode, roots = self._setting("sslmode"), self._setting("sslrootcert")
        if roots == "system" and mode not in (None, "verify-full"):
            raise _refused("sslrootcert=system", "needs sslmode=verify-full, as anyone can get some certificate")
        # Channel binding shows that nobody sits between client and server. asyncpg lacks it, but checking the
        # server's certificate and name shows the same.
        if self.binds_channel and mode == "disable":
            raise _refused("channel_binding=require", "needs TLS, which sslmode=disable turns off")
        if self.binds_channel or roots == "system":
            left["sslmode"] = "verify-full"
        return roots == "system" or (self.binds_channel and not (roots or _home_file("root.crt")))

    def _addresses(self) -> list[dict[str, str]]:
        """The parameters of each host in turn. asyncpg would give them all one timeout, which the first can use up."""
        left = self._left
        if "hostaddr" in left:
            if "host" in left and self._setting("sslmode") == "verify-full":
                raise _refused("hostaddr", "cannot be combined with checking the certificate's name against host")
            left["host"] = left.pop("hostaddr")
        if "host" not in left:
            return [{}]
        hosts, ports = left.pop("host").split(","), left.pop("port", "").split(",")
        if len(ports) not in (1, len(hosts)) or not all(port.isdecimal() for port in ports if port):
            raise _refused("port", "must be one number, or one for each host")
        addresses = []
        for host, port in zip(hosts, ports * len(hosts), strict=False):
            is_ipv6 = host.count(":") > 1 and not host.startswith(("/", "["))
            address = {"host": f"[{host}]" if is_ipv6 else host, "port": port}
            addresses.append({name: value for name, value in address.items() if value})
        return addresses

    def _socket_options(self) -> dict[str, tuple[int, int, int]]:
        """As in libpq, keepalives are on unless turned off, and what the system lacks has no effect."""
        options = {"keepalives": (socket.SOL_SOCKET, socket.SO_KEEPALIVE, int(self._number("keepalives", int) != 0))}
        for name, constants in _TCP_OPTIONS.items():
            known = [getattr(socket, constant) for constant in constants if hasattr(socket, constant)]
            if (value := self._number(name, int) or 0) > 0 and known:
                options[name] = socket.IPPROTO_TCP, known[0], value
        return options

    def _setting(self, name: str) -> str | None:
        return self._left.get(name) or os.environ.get(f"PG{name.replace('_', '').upper()}") or None

    def _choice(self, name: str, choices: tuple[str, ...]) -> str | None:
        if name not in self._left:
            return None
        if (word := self._left.pop(name).lower()) not in choices:
            raise _refused(name, f"must be one of {', '.join(choices)}")
        return word

    def _number(self, name: str, kind: Callable[[str], T]) -> T | None:
        try:
            return kind(self._left.pop(name)) if name in self._left else None
        except ValueError:
            raise _refused(name, f"must be a {'whole ' * (kind is int)}number") from None

    def _arguments(self, limits: _Limits) -> dict[str, Any]:
        found = {}
        for name, (kind, least) in limits.items():
            if (value := self._number(name, kind)) is not None:
                if not value >= least:
                    raise _refused(name, f"must be at least {least}")
                found[name] = value
        return found


def _home_file(name: str) -> str | None:
    path = os.path.expanduser(f"~/.postgresql/{name}")
    return path if os.path.exists(path) else None


def _refused(name: str, reason: str) -> ValidationError:
    source = f" (or {variable})" if os.environ.get(variable := _VARIABLES.get(name, "")) else ""
    return ValidationError(f"The Postgres parameter {name}{source} {reason}. Change or remove it.")
