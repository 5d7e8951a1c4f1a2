"""Where a study is kept: in its folder's study.db, or in the database that the folder's study.json names."""

import os
import re
import secrets
import sqlite3
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

import optuna
from sqlalchemy.engine import URL, make_url
from sqlalchemy.exc import ArgumentError, SQLAlchemyError
from sqlalchemy.pool import NullPool

from trainer.errors import InputError, RunError, one_line
from trainer.files import Record, parse_record, read_json, write_record

NAME = "tp-autotune"
SECRET_KEY = re.compile(r"pass(?!file)|pwd|secret|token", re.IGNORECASE)
SECRET_INSIDE = re.compile(r"(?:password|pwd)\s*=\s*([^;\s]+)", re.IGNORECASE)  # ODBC and libpq write it so.


class Pointer(Record):
    version: Literal[1] = 1
    storage: str  # It is the URL without its password.
    name: str


class StudyFile:
    """It stands for one file, and not for another that later takes its path."""

    def __init__(self, path: Path) -> None:
        self.path, descriptor = path, os.open(path, os.O_PATH)  # While that is open, no other file gets its number.
        weakref.finalize(self, os.close, descriptor)
        self.status = os.fstat(descriptor)

    @property
    def in_place(self) -> bool:
        with suppress(OSError):
            return os.path.samestat(self.status, self.path.stat())
        return False


def open_file(file: StudyFile, writable: bool, create: bool = False) -> optuna.storages.RDBStorage:
    def connect() -> sqlite3.Connection:
        if not file.in_place:
            raise sqlite3.OperationalError("it has been moved, removed or replaced")
        # A reader holds its lock for milliseconds, and the timeout outwaits it. WAL would not work on NFS.
        connection = sqlite3.connect(f"{file.path.absolute().as_uri()}?mode=rw", timeout=120, uri=True)
        connection.execute(f"PRAGMA query_only = {not writable}")
        return connection

    options = {"creator": connect, "poolclass": NullPool}
    return optuna.storages.RDBStorage("sqlite://", engine_kwargs=options, skip_table_creation=not create)


class Database:
    """It is the database of --storage, and keeps its password out of every message and file."""

    def __init__(self, text: str) -> None:
        try:
            url = make_url(text)
        except (ArgumentError, ValueError):
            raise InputError("--storage is not a database URL, such as postgresql://user@host/name.") from None
        after_password = text.partition("://")[2].partition(":")[2].partition("@")[2]
        if url.password and "@" in after_password and url.get_backend_name() != "sqlite":
            raise InputError("--storage has an @ after its password. In a password, write @ as %40.")
        if url.get_backend_name() == "sqlite":
            if url.database in (None, "", ":memory:"):
                raise InputError("--storage names a database in memory, which would be lost. Name a file.")
            url = url.set(database=str(Path(url.database or "").absolute()))
        values = url.normalized_query
        hidden = [key for key in values if SECRET_KEY.search(key) or SECRET_INSIDE.search(" ".join(values[key]))]
        found = [secret for key in hidden for value in values[key] for secret in (value, *SECRET_INSIDE.findall(value))]
        self._url, self._secrets = url, [url.password, *found]
        plain = URL.create(url.drivername, url.username, None, url.host, url.port, url.database, url.query)
        self.public = plain.difference_update_query(hidden).render_as_string()

    def open(self, create: bool = False) -> optuna.storages.RDBStorage:
        try:
            text, options = self._url.render_as_string(hide_password=False), {"poolclass": NullPool}
            return optuna.storages.RDBStorage(text, engine_kwargs=options, skip_table_creation=not create)
        except Exception as error:  # Each driver has errors of its own.
            cause = error.__cause__ if isinstance(error, ImportError) else error
            remedy = " Install that driver." if isinstance(error, ImportError) else ""
            words = self.words(cause or error)
            raise InputError(f"The database {self.public} cannot be opened: {words}{remedy}") from None

    def words(self, error: BaseException) -> str:
        text = str(getattr(error, "orig", None) or error)
        for secret in filter(None, self._secrets):
            text = text.replace(secret, "***")
        return one_line(Exception(text))


@contextmanager
def storage_errors(folder: Path, database: Database | None) -> Iterator[None]:
    """Turns a full disk, or a database that has gone away, into an error for the user."""
    try:
        yield
    except (SQLAlchemyError, optuna.exceptions.StorageInternalError) as error:
        cause = error.__cause__ or error
        words = database.words(cause) if database else one_line(getattr(cause, "orig", None) or cause)
        raise RunError(f"The study of {folder} cannot be read or written: {words}.") from None


def find_pointer(folder: Path, given: Database | None) -> tuple[Database, str] | None:
    """Returns the database and the name of the folder's study, unless that is in study.db or there is none."""
    if not (path := folder / "study.json").exists():
        if given and (folder / "study.db").exists():
            raise InputError(f"{folder} keeps its study in study.db. Leave out --storage, or choose another folder.")
        return None
    pointer = parse_record(Pointer, read_json(path), path)
    return given or Database(pointer.storage), pointer.name


def new_name() -> str:
    return f"{NAME}-{secrets.token_hex(6)}"


def write_pointer(folder: Path, database: Database, name: str) -> None:
    write_record(folder / "study.json", Pointer(storage=database.public, name=name))
