"""Statements written in SQLAlchemy Core, compiled once and run directly on the driver."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from sys import intern
from typing import Any, NamedTuple

from sqlalchemy import (
    BindParameter,
    Boolean,
    ColumnElement,
    Dialect,
    Double,
    Enum,
    FromClause,
    Integer,
    Table,
    bindparam,
    select,
    true,
)
from sqlalchemy.dialects.postgresql import psycopg
from sqlalchemy.dialects.sqlite import pysqlite
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.sql.functions import FunctionElement

from cortex_worker.db.columns import Cipher, EncryptedJson, Json

Row = dict[str, Any]
ChainedStatementBuilder = Callable[[FromClause], Any]


class Query:
    """One statement, or a chain of statements that runs atomically.

    Each of `links` builds a statement from the single row that the previous statement returned, and
    has no effect if there was no row. The result joins the columns of all those rows. PostgreSQL
    runs a chain as one statement, so it takes one round trip and a stalled client holds no lock.
    """

    def __init__(self, first_statement: Any, *links: ChainedStatementBuilder) -> None:
        self.first_statement, self.links = first_statement, links

    def build_single_statement(self) -> Any:
        if not self.links:
            return self.first_statement
        parts = [self.first_statement.cte("link0")]
        joined = parts[0]
        for link in self.links:
            parts.append(link(parts[-1]).cte(f"link{len(parts)}"))
            joined = joined.outerjoin(parts[-1], true())
        return select(*(column for part in parts for column in part.c)).select_from(joined)

    def build_statements(self) -> list[Any]:
        statements = [self.first_statement]
        for link in self.links:
            previous_columns = statements[-1].exported_columns
            row = select(*(bind_column(column).label(column.name) for column in previous_columns))
            statements.append(link(row.subquery()))
        return statements


def _enable_constant_inlining(dialect: Dialect) -> Dialect:
    """Make `dialect` render constants as literals.

    A prepared statement can use a partial index only if the index condition's values are literals.
    """
    base_compiler: Any = dialect.statement_compiler

    def visit_bindparam(self: SQLCompiler, bind: BindParameter[Any], **options: Any) -> Any:
        return base_compiler.visit_bindparam(
            self, bind, **options | {"literal_binds": not bind.required}
        )

    dialect.statement_compiler = type(
        "Compiler", (base_compiler,), {"visit_bindparam": visit_bindparam}
    )
    return dialect


POSTGRESQL = _enable_constant_inlining(psycopg.dialect(paramstyle="numeric_dollar"))  # type: ignore[no-untyped-call]
SQLITE = _enable_constant_inlining(pysqlite.dialect())

_Converter = Callable[[Any, Cipher], Any]


class CompiledStatement(NamedTuple):
    sql: str
    arguments: list[tuple[str, _Converter | None]]
    columns: list[str]
    decoders: list[tuple[str, _Converter]]

    def encode(self, values: Mapping[str, Any], cipher: Cipher) -> list[Any]:
        return [
            value if (value := values[name]) is None or not convert else convert(value, cipher)
            for name, convert in self.arguments
        ]

    def decode(self, row: Sequence[Any], cipher: Cipher) -> Row:
        values = dict(zip(self.columns, row, strict=True))
        for name, convert in self.decoders:
            if (value := values[name]) is not None:
                values[name] = convert(value, cipher)
        return values


@cache
def compile_query(query: Query, dialect: Dialect) -> list[CompiledStatement]:
    statements = (
        [query.build_single_statement()] if dialect is POSTGRESQL else query.build_statements()
    )
    return [_compile_statement(statement, dialect) for statement in statements]


def _compile_statement(statement: Any, dialect: Dialect) -> CompiledStatement:
    compiled = statement.compile(dialect=dialect)
    # Rows become keyword arguments, which Python matches quickly only if they are interned.
    columns = [(intern(str(column.name)), column.type) for column in statement.exported_columns]
    return CompiledStatement(
        compiled.string,
        [
            (intern(name.removeprefix(ARGUMENT_PREFIX)), _get_encoder(compiled.binds[name].type))
            for name in compiled.positiontup
        ],
        [name for name, _ in columns],
        [
            (name, convert)
            for name, column_type in columns
            if (convert := _get_decoder(column_type))
        ],
    )


def _get_encoder(column_type: Any) -> _Converter | None:
    if isinstance(column_type, Json):
        dump = column_type.adapter.serializer.to_json
        if isinstance(column_type, EncryptedJson):
            return lambda value, cipher: cipher.encrypt(dump(value))
        return lambda value, _: dump(value).decode()
    if isinstance(column_type, Enum):
        return lambda value, _: str(value)
    return None


def _get_decoder(column_type: Any) -> _Converter | None:
    if isinstance(column_type, Json):
        parse = column_type.adapter.validator.validate_json
        return lambda value, cipher: parse(cipher.decrypt(value))
    if isinstance(column_type, Enum):
        members = {str(member): member for member in column_type.enum_class or ()}
        return lambda value, _: members[value]
    if isinstance(column_type, Boolean):
        return lambda value, _: bool(value)
    return None


# SQLAlchemy reserves column names as bind names in INSERT and UPDATE.
ARGUMENT_PREFIX = "arg_"
_SESSION_LOCK_NAMESPACE = 0x636F7274
# After this wait for a session lock, a process terminates stalled lock holders.
LOCK_TIMEOUT_SECONDS = 4
_STRING_LIST = Json(list[str])


def bind_arg(name: str, column_type: Any) -> BindParameter[Any]:
    return bindparam(ARGUMENT_PREFIX + name, type_=column_type)


def bind_column(column: ColumnElement[Any], name: str | None = None) -> BindParameter[Any]:
    return bind_arg(name or column.name, column.type)


def bind_columns(table: Table, names: Iterable[str]) -> dict[str, Any]:
    return {name: bind_column(table.c[name]) for name in names}


def get_field_values(record: Any) -> dict[str, Any]:
    """Return the fields of the dataclass `record` as query arguments."""
    return {name: getattr(record, name) for name in record.__dataclass_fields__}


def match_columns(*columns: ColumnElement[Any]) -> list[ColumnElement[bool]]:
    """Return conditions that each of `columns` equals the argument with the same name."""
    return [column == bind_column(column) for column in columns]


def match_any(column: ColumnElement[Any], name: str) -> ColumnElement[bool]:
    """Return `column IN name`. The list is one argument, so the SQL text is constant."""
    return _InList(column, bind_arg(name, _STRING_LIST)).as_comparison(1, 2)


class SessionLocks(FunctionElement[int]):
    """Advisory locks on sessions, held until the transaction ends by any writer of their steps.

    Row locks are not used, because statements that lock a row and then update it deadlock each
    other.
    """

    type = Integer()
    inherit_cache = True

    def __init__(self, argument_name: str) -> None:
        super().__init__(bind_arg(argument_name, _STRING_LIST))


def disable_index(column: ColumnElement[Any]) -> ColumnElement[Any]:
    """Prevent SQLite, which has no statistics for choosing, from using the index on `column`."""
    return _Unindexed(column)


class _Unindexed(FunctionElement[Any]):
    inherit_cache = True


class _InList(FunctionElement[bool]):
    type = Boolean()
    inherit_cache = True


class _Now(FunctionElement[float]):
    type = Double()
    inherit_cache = True


NOW = _Now()


@compiles(_InList, "postgresql")
def _compile_in_list_postgresql(element: _InList, compiler: SQLCompiler, **options: Any) -> str:
    column, values = (compiler.process(clause, **options) for clause in element.clauses)
    return f"{column} = ANY(ARRAY(SELECT json_array_elements_text(({values})::json)))"


@compiles(_InList, "sqlite")
def _compile_in_list_sqlite(element: _InList, compiler: SQLCompiler, **options: Any) -> str:
    column, values = (compiler.process(clause, **options) for clause in element.clauses)
    return f"{column} IN (SELECT value FROM json_each({values}))"


@compiles(SessionLocks, "postgresql")
def _compile_locks_postgresql(element: SessionLocks, compiler: SQLCompiler, **options: Any) -> str:
    ids = compiler.process(element.clauses, **options)
    return (
        f"(SELECT count(pg_advisory_xact_lock({_SESSION_LOCK_NAMESPACE}, hashtext(id))) "
        f"FROM json_array_elements_text(({ids})::json) AS id "
        f"WHERE set_config('lock_timeout', '{LOCK_TIMEOUT_SECONDS}s', true) <> '')"
    )


@compiles(SessionLocks, "sqlite")
def _compile_locks_sqlite(*_: Any, **__: Any) -> str:
    return "0"  # A write transaction locks the whole database.


@compiles(_Unindexed)
def _compile_unindexed(element: _Unindexed, compiler: SQLCompiler, **options: Any) -> str:
    return "+" * (compiler.dialect.name == "sqlite") + compiler.process(element.clauses, **options)


@compiles(_Now, "postgresql")
def _compile_now_postgresql(*_: Any, **__: Any) -> str:
    return "date_part('epoch', statement_timestamp())"


@compiles(_Now, "sqlite")
def _compile_now_sqlite(*_: Any, **__: Any) -> str:
    return "((julianday('now') - 2440587.5) * 86400.0)"
