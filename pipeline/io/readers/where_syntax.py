"""Parse a `--where` predicate, and infer the type of each column from the way that it is used.

Text files and partition keys have no types, so `h > 9` is what says that `h` is a number.
"""

import re
from collections import defaultdict

import pyarrow as pa
import sqlglot
from sqlglot import exp
from sqlglot.dialects.spark import Spark

from pipeline.common.errors import ConfigError, quote_value
from pipeline.io.readers.where_values import (
    HOURLY_PARTITION_PATTERN,
    Operand,
    ValueType,
    parse_exact_timestamps,
)
from pipeline.parsing.numbers import NUMBER_PATTERN

_ORDERINGS = (exp.LT, exp.LTE, exp.GT, exp.GTE)
_COMPARISONS = (exp.EQ, exp.NEQ, exp.NullSafeEQ, exp.NullSafeNEQ, exp.In, *_ORDERINGS)
_ARITHMETIC = (exp.Add, exp.Sub, exp.Mul, exp.Div, exp.Neg, exp.Abs, exp.Round, exp.Floor, exp.Ceil)
# Every pass and every worker must select the same rows, so each of these depends on its row alone.
_SUPPORTED_NODES = (
    *(exp.Column, exp.Identifier, exp.Literal, exp.RawString, exp.Boolean, exp.Null, exp.Paren),
    *(exp.And, exp.Or, exp.Not, exp.Is, exp.Between, *_COMPARISONS, *_ARITHMETIC, exp.Mod),
    *(exp.Like, exp.ILike, exp.Escape, exp.RegexpLike, exp.StartsWith, exp.EndsWith, exp.Contains),
    *(exp.Lower, exp.Upper, exp.Length, exp.Substring, exp.Left, exp.Right, exp.Coalesce),
    *(exp.Cast, exp.DataType, exp.DataTypeParam, exp.Interval, exp.Var),
)
_DATE_PATTERN = re.compile(rf"\d{{4}}-\d\d?-\d\d?(?:[ T].*)?|{HOURLY_PARTITION_PATTERN}")
_MAX_EXACT_FLOAT64_INTEGER = 2**53
_DECIMAL_TYPE = "DECIMAL(38, 6)"


class _WhereDialect(Spark):
    """Spark's SQL, in which "a" is text and `a b` is a column, with the standard 'it''s'."""

    class Tokenizer(Spark.Tokenizer):
        STRING_ESCAPES = ["\\", "'"]


def build_where_error(text: str, problem: str) -> ConfigError:
    """Return the error for the predicate `text`, which has `problem`."""
    return ConfigError(
        f"--where {quote_value(text)} {problem}. Compare columns with values, by = != < <= > >= IN "
        "BETWEEN LIKE or IS NULL, and join the comparisons with AND, OR and NOT. Put text and "
        "dates in single quotes.",
        setting="--where",
    )


def parse_predicate(text: str) -> tuple[exp.Expr, dict[str, Operand]]:
    """Return the syntax tree of `text`, whose columns are aliases, and each alias's operand."""
    try:
        root = exp.Paren(this=sqlglot.parse_one(text, dialect=_WhereDialect))
    except (sqlglot.errors.SqlglotError, RecursionError) as error:
        raise build_where_error(text, "is not a valid SQL predicate") from error
    for path in list(root.find_all(exp.Dot)):  # The parser ends a column's name at four parts.
        if isinstance(path.this, exp.Column | exp.Dot) and path.expression.key == "identifier":
            path.replace(exp.column(".".join(part.name for part in path.parts), quoted=True))
    for node in root.walk():
        if problem := _find_problem(node):
            raise build_where_error(text, f"has {quote_value(node.sql('spark'))}, which {problem}")
    for node in list(root.find_all(exp.Between, exp.In, exp.Like, exp.ILike)):
        _expand_shorthand(node)

    aliases: dict[Operand, str] = {}
    typed_columns = [(column, _infer_operand_type(column)) for column in root.find_all(exp.Column)]
    for comparison in list(root.find_all(*_COMPARISONS)):
        _cast_literals(comparison, text)
    for column, value_type in typed_columns:
        operand = Operand(".".join(part.name for part in column.parts), value_type)
        alias = aliases.setdefault(operand, f"{len(aliases)}: {operand.column} as {value_type}")
        reference: exp.Expr = exp.column(alias, quoted=True)
        if value_type is ValueType.DECIMAL:
            reference = exp.cast(reference, _DECIMAL_TYPE)
        column.replace(exp.cast(reference, "BOOLEAN") if _is_condition(column) else reference)
    return root, {alias: operand for operand, alias in aliases.items()}


def _find_problem(node: exp.Expr) -> str | None:
    """Return why `node` cannot be evaluated, or None if it can."""
    if not isinstance(node, _SUPPORTED_NODES):
        return "is not supported"
    if isinstance(node, exp.In) and not node.expressions:
        return "needs a list of values in parentheses"
    if isinstance(node, exp.Sub) and node.this.is_number and node.expression.is_number:
        return "is a subtraction, and not a date"
    if _is_condition(node) and not node.find(exp.Column):
        return "names no column"
    if isinstance(node, _ORDERINGS) and all(
        isinstance(side.unnest(), exp.Column) for side in (node.this, node.expression)
    ):
        return "needs a type: write CAST(column AS DOUBLE) or CAST(column AS TIMESTAMP)"
    return None


def _is_condition(node: exp.Expr) -> bool:
    """Return whether `node` is the whole predicate, or an operand of AND, OR or NOT."""
    parent = _get_parent(node)
    return parent is None or isinstance(parent, exp.Connector | exp.Not)


def _get_parent(node: exp.Expr) -> exp.Expr | None:
    """Return the nearest ancestor of `node` that is not a pair of parentheses."""
    parent = node.parent
    return _get_parent(parent) if isinstance(parent, exp.Paren) else parent


def _expand_shorthand(node: exp.Expr) -> None:
    """Replace a BETWEEN or IN with comparisons of one type each, and give LIKE Spark's escape."""
    alternatives: list[exp.Expr] = []
    if isinstance(node, exp.Between):
        bounds = [(node.args["low"], node.args["high"])]
        for low, high in bounds + [bounds[0][::-1]] * bool(node.args.get("symmetric")):
            alternatives.append(exp.and_(node.this >= low, node.this <= high))
    elif isinstance(node, exp.In):
        items_by_type = defaultdict(list)
        for item in node.expressions:
            items_by_type[_infer_type(item, is_ordering=False)].append(item)
        alternatives += (node.this.isin(*items) for items in items_by_type.values())
    elif isinstance(node.parent, exp.Escape):
        return
    else:
        alternatives.append(exp.Escape(this=node.copy(), expression=exp.Literal.string("\\")))
    node.replace(exp.paren(exp.or_(*alternatives)))


def _infer_type(node: exp.Expr, is_ordering: bool) -> ValueType | None:
    """Return the type that the expression `node` implies for what it is combined with, if any.

    A quoted number is a number only if `is_ordering`, as for `<`.
    """
    node = node.unnest()
    if node.is_string and _DATE_PATTERN.fullmatch(node.name):
        return ValueType.TIMESTAMP
    if node.is_number or (node.is_string and is_ordering):
        digits = node.sql() if node.is_number else node.name
        if re.fullmatch(NUMBER_PATTERN, digits):
            is_large = (
                digits.lstrip("-").isdigit() and abs(int(digits)) >= _MAX_EXACT_FLOAT64_INTEGER
            )
            return ValueType.DECIMAL if is_large else ValueType.NUMBER
    if isinstance(node, exp.Interval) or (
        isinstance(node, exp.Cast) and node.is_type(*exp.DataType.TEMPORAL_TYPES)
    ):
        return ValueType.TIMESTAMP
    if isinstance(node, exp.Mod):
        return ValueType.DECIMAL
    if isinstance(node, exp.Boolean | exp.Length) or (
        isinstance(node, exp.Cast) and node.is_type(*exp.DataType.NUMERIC_TYPES)
    ):
        return ValueType.NUMBER
    if isinstance(node, (*_ARITHMETIC, exp.Coalesce)):
        default = None if isinstance(node, exp.Coalesce) else ValueType.NUMBER
        return _infer_common_type(node) or default
    return None


def _infer_common_type(node: exp.Expr) -> ValueType | None:
    """Return the type that the operands of `node` imply for each other, if any."""
    types = {_infer_type(child, isinstance(node, _ORDERINGS)) for child in node.iter_expressions()}
    by_precedence = (ValueType.TIMESTAMP, ValueType.DECIMAL, ValueType.NUMBER)
    return next((value_type for value_type in by_precedence if value_type in types), None)


def _infer_operand_type(node: exp.Expr) -> ValueType:
    """Return the type that `node`, a column, has in its parent expression."""
    parent = _get_parent(node)
    if parent is None or _is_condition(node):
        return ValueType.NUMBER
    if isinstance(parent, exp.Cast):
        is_temporal = parent.is_type(*exp.DataType.TEMPORAL_TYPES)
        return ValueType.TIMESTAMP if is_temporal else ValueType.TEXT
    if isinstance(parent, exp.Coalesce):
        return _infer_common_type(parent) or _infer_operand_type(parent)
    if isinstance(parent, (*_ARITHMETIC, exp.Mod)):
        return _infer_type(parent, is_ordering=False) or ValueType.NUMBER
    if isinstance(parent, (*_COMPARISONS, exp.Is)):
        return _infer_common_type(parent) or ValueType.TEXT
    return ValueType.TEXT


def _cast_literals(comparison: exp.Expr, text: str) -> None:
    """Parse the literal operands of `comparison` in the same way as the values of a column."""
    value_type = _infer_common_type(comparison)
    exp.replace_children(comparison, lambda child: _cast_literal(child, value_type, text))


def _cast_literal(node: exp.Expr, value_type: ValueType | None, text: str) -> exp.Expr:
    """Return `node`, from the predicate `text`, as `value_type` if it is a literal."""
    literal = node.unnest()
    if isinstance(literal, exp.Boolean):
        return exp.Literal.number(int(literal.this))
    if value_type is ValueType.TIMESTAMP and literal.is_string:
        timestamp = parse_exact_timestamps(pa.array([literal.name]))[0]
        if not timestamp.is_valid:
            raise build_where_error(text, f"has {quote_value(literal.name)}, which is not a date")
        return exp.cast(exp.Literal.string(timestamp.as_py()), "TIMESTAMPTZ")
    digits = literal.name if literal.is_string else literal.sql()
    if value_type is ValueType.NUMBER and re.fullmatch(NUMBER_PATTERN, digits):
        return exp.Literal.number(f"{float(digits):.17e}")  # With an exponent, it is a DOUBLE.
    if value_type is ValueType.DECIMAL and literal.is_string:
        return exp.cast(literal.copy(), _DECIMAL_TYPE)
    return node
