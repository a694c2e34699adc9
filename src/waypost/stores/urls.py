"""Choosing a store by URL, and the default one."""

import os
import re
import threading
import weakref
from urllib.parse import parse_qsl, unquote, unquote_plus

from waypost.errors import ValidationError
from waypost.stores.memory import InMemoryWorkflowCheckpointStore
from waypost.stores.postgres import open_postgres
from waypost.stores.sealing.keys import KEY_VARIABLE, GivenKeys
from waypost.stores.sqlite import SQLiteDatabase
from waypost.stores.sqlite.file import DEFAULT_FOLDER
from waypost.stores.store import Store

STORE_VARIABLE = "WAYPOST_STORE"
DEFAULT_PATH = f"{DEFAULT_FOLDER}/waypost.db"

# In a URL's login, unless that is the messages' own example; or as a parameter.
_PASSWORD = re.compile(
    r"(:/+(?!user:password@host\b)[^\s:/@]*:)(\S+)(?=@)|(password=|[?&]\w*(?:key|token|secret)=)([^&\s]+)",
    re.IGNORECASE,
)

_shared: "weakref.WeakValueDictionary[object, Store]" = weakref.WeakValueDictionary()
_sharing = threading.Lock()


def default_url() -> str:
    return os.environ.get(STORE_VARIABLE) or DEFAULT_PATH


def open_store(url: str | os.PathLike[str] | None = None, *, create: bool = True, key: GivenKeys = None) -> Store:
    """Open `memory://`, `postgresql://...`, `sqlite:///path` or a bare path; without a URL, the default store.

    Nothing is touched until first use. With `create=False`, a store that is not there is then an error.
    With a `key`, by default that in `WAYPOST_KEY`, all that users and models wrote is stored encrypted.
    """
    text = default_url() if url is None else os.fspath(url)
    if re.search(r"(^|\s)(host|dbname|password)\s*=", text) and "://" not in text:
        raise ValidationError("A Postgres store is named by a URL: postgresql://user:password@host/database.")
    found = re.match(r"\s*([A-Za-z][\w+.-]+):(//|/?(?=.*@))", text)
    if not found:
        if re.search(r"\?\w+=[^/]*\Z", text):
            raise ValidationError("A store's path takes no parameters. Write a URL: sqlite:///path?namespace=NAME.")
        return Store(SQLiteDatabase(text, create=create), key=key)
    scheme, rest = found[1].lower(), text[found.end() :]
    if scheme == "memory" and "?" not in rest:
        return InMemoryWorkflowCheckpointStore(key=key)
    if scheme == "sqlite" and rest.startswith("/"):
        return _open_sqlite(rest[1:], create, key)
    if scheme.partition("+")[0] in ("postgres", "postgresql") and found[2] == "//":
        return open_postgres(text.strip(), create=create, key=key)
    # The rest of the URL may hold a password, so only its scheme is named.
    raise ValidationError(
        f"The store URL that starts with '{scheme}:' is not understood. Use a path, sqlite:///relative/path, "
        "sqlite:////absolute/path, memory:// or postgresql://user:password@host/database."
    )


def _open_sqlite(rest: str, create: bool, key: GivenKeys) -> Store:
    path, _, query = rest.partition("?")
    parameters = dict(parse_qsl(query, keep_blank_values=True))
    namespace = parameters.pop("namespace", "default")
    if parameters:
        raise ValidationError(
            f"A SQLite URL takes only the parameter namespace; got {min(parameters)!r}. In its path, write ? as %3F."
        )
    return Store(SQLiteDatabase(unquote(path), create=create), namespace, key)


def without_passwords(text: str, url: str = "") -> str:
    """Mask each key and each URL's password in the text, and that of `url` also where it stands as a word."""
    for found in _PASSWORD.finditer(url):
        password = found[2] or found[4]
        for form in password, unquote(password), unquote_plus(password):
            text = re.sub(rf"(?<!\w){re.escape(form)}(?!\w)", "***", text)
    return re.sub(r"\bwpk_[0-9a-f]{16,}", "wpk_***", _PASSWORD.sub(r"\1\3***", text))


def default_store() -> Store:
    """Workflows share it, so that their commits share transactions. With `memory://` each gets its own."""
    store = open_store()
    with _sharing:
        return _shared.setdefault((store.database.identity, store.namespace, os.environ.get(KEY_VARIABLE)), store)
