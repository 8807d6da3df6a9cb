"""Compare formulas: scalars at fixed sample points, and sets, tuples and equations by parts."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from fractions import Fraction
from functools import lru_cache
from itertools import pairwise
from math import inf
from random import Random
from typing import NamedTuple

from voirdire.answers.decision import Reason
from voirdire.answers.limits import LimitExceededError
from voirdire.answers.maths.evaluation import (
    Number,
    UndefinedValueError,
    are_equal,
    convert_to_fraction,
    evaluate,
    normalize_formula,
)
from voirdire.answers.maths.syntax import BRACKETS, INFINITY, Node, build_node, build_number, negate
from voirdire.answers.numbers.quantities import Quantity, compare_amounts
from voirdire.answers.numbers.units import Unit
from voirdire.answers.reading import ReadingContext

Point = dict[str, Fraction]

# A variable's domain is not known. Expressions are equal if they agree on all of these, different
# if they disagree somewhere in each, and otherwise unproven: |x| and x, (-1)^2n and 1.
_DOMAINS: dict[str, Callable[[Random], Fraction]] = {
    "small": lambda random: Fraction(random.randint(50, 950), 1009),
    "positive": lambda random: Fraction(random.randint(1100, 20_000), 1013),
    "whole": lambda random: Fraction(random.randint(2, 24)),
    "signed": lambda random: Fraction(random.randint(-9000, 3000), 1019),
}
_POSITIVE_DOMAINS = ("small", "positive", "whole")
_ALGEBRAIC_LETTERS = set("abcnxyz")
_POINTS_PER_DOMAIN = 5
_INTEGER_POINTS = (*range(1, 61), 997, 10_000)
_MAX_SHIFT = 8  # periods between two forms of one family of solutions
_MIN_MAGNITUDE = Fraction(1, 10**25)


@lru_cache(maxsize=256)
def _get_samples(domain: str, variable: str) -> list[Fraction]:
    random = Random(f"{domain} {variable}")
    return [_DOMAINS[domain](random) for _ in range(_POINTS_PER_DOMAIN)]


def _iter_points(domain: str, variables: Iterable[str]) -> Iterator[Point]:
    for index in range(_POINTS_PER_DOMAIN):
        yield {variable: _get_samples(domain, variable)[index] for variable in variables}


def _evaluate_pairs(
    one: Node, other: Node, points: Iterable[Point]
) -> Iterator[tuple[Number, Number]]:
    """Yield both values at each point where both are defined."""
    for point in points:
        try:
            yield evaluate(one, point), evaluate(other, point)
        except UndefinedValueError, LimitExceededError:
            continue


def compare_scalars(value: Node, gold: Node, context: ReadingContext) -> Reason:
    value = _rename_parameter(value, gold, context)
    outcome = _compare_at_points(value, gold, context, {})
    if any(node.op == "log" and len(node.args) == 1 for node in (*value.walk(), *gold.walk())):
        in_base_ten = _compare_at_points(value, gold, context, {"log": Fraction(10)})
        return outcome if outcome is in_base_ten else Reason.AMBIGUOUS_FORM
    if outcome is not Reason.MATCH and (value.op == "°") != (gold.op == "°"):
        value, gold = (node.args[0] if node.op == "°" else node for node in (value, gold))
        return _compare_at_points(value, gold, context, {})
    return outcome


def _rename_parameter(value: Node, gold: Node, context: ReadingContext) -> Node:
    """Rewrite nπ as kπ, if each side has one free parameter that the question does not name."""
    value_only, expected = value.variables - gold.variables, gold.variables - value.variables
    letters = value_only | expected
    if not (
        len(value_only) == len(expected) == 1
        and (letters <= set("kmnt") or letters <= set("acCk"))
        and context.question
    ):
        return value
    if re.search(rf"(?<![\w\\'])[{''.join(letters)}]\b", context.question.text):
        return value
    return value.substitute({Node("name", text=min(value_only)): Node("name", text=min(expected))})


def _compare_at_points(value: Node, gold: Node, context: ReadingContext, base: Point) -> Reason:
    variables = value.variables | gold.variables
    if not variables:
        return _compare_constants(value, gold, context, base)
    if _is_integer_formula(value, gold):
        points = ({min(variables): Fraction(index)} | base for index in _INTEGER_POINTS)
        outcomes = {are_equal(*pair) for pair in _evaluate_pairs(value, gold, points)}
        if outcomes == {True}:
            return Reason.MATCH
    agreements = set()
    for domain in _POSITIVE_DOMAINS if _has_physical_symbols(value, gold) else _DOMAINS:
        pairs = _evaluate_pairs(
            value, gold, (point | base for point in _iter_points(domain, variables))
        )
        if (first := next(pairs, None)) is not None:
            agreements.add(are_equal(*first) and all(are_equal(*pair) for pair in pairs))
    if agreements == {True}:
        return Reason.MATCH
    # With other letters it may be the same answer in other notation, or a number with a unit.
    if agreements == {False} and not _may_differ_in_letters_only(value, gold):
        if _is_same_family(value, gold):
            return Reason.UNPROVEN
        return Reason.ROUNDED if _has_rounded_coefficient(value, gold) else Reason.MISMATCH
    return Reason.UNPROVEN


def _has_physical_symbols(value: Node, gold: Node) -> bool:
    """Return True for formulas such as √(GM/r), whose letters stand for positive quantities."""
    has_absolute_value = any(node.op == "abs" for node in (*value.walk(), *gold.walk()))
    return len(gold.variables - _ALGEBRAIC_LETTERS) > 1 and not has_absolute_value


def _is_integer_formula(value: Node, gold: Node) -> bool:
    """Return True for formulas in `n` alone with a floor or a ceiling, which count something."""
    has_rounding = any(node.op in ("floor", "ceil") for node in (*value.walk(), *gold.walk()))
    return has_rounding and value.variables == gold.variables == {"n"}


def _has_rounded_coefficient(value: Node, gold: Node) -> bool:
    """Return True if decimal coefficients keep two formulas within 1%, as in 0.612c and 0.61c."""
    nodes = (*value.walk(), *gold.walk())
    if not any(node.op == "number" and node.value.denominator % 25 == 0 for node in nodes):
        return False
    points = _iter_points("positive", value.variables | gold.variables)
    ratios = [
        convert_to_fraction(ratio)
        for ratio, _ in _evaluate_pairs(build_node("/", value, gold), gold, points)
    ]
    return bool(ratios) and all(ratio and abs(ratio - 1) * 100 < 1 for ratio in ratios)


def _is_same_family(value: Node, gold: Node) -> bool:
    """Return True if two expressions with `+ C` or `+ kπ` differ by a constant."""
    variables = value.variables | gold.variables
    is_periodic = variables <= {"k", "n"} and any(node.op in ("pi", "°") for node in gold.walk())
    if "C" not in variables and not is_periodic:
        return False
    gaps = _evaluate_pairs(
        build_node("+", value, negate(gold)), gold, _iter_points("positive", variables)
    )
    first, *rest = [gap for gap, _ in gaps] or [Fraction(0)]
    if not all(are_equal(first, gap) for gap in rest):
        return False
    if "C" in variables or len(variables) > 1:
        return True
    # The sets are equal only if they differ by a multiple of the period.
    points = [dict.fromkeys(variables, Fraction(index)) for index in range(-_MAX_SHIFT, _MAX_SHIFT)]
    values = list(_evaluate_pairs(value, gold, points))
    return any(are_equal(values[len(values) // 2][0], expected) for _, expected in values)


def _may_differ_in_letters_only(value: Node, gold: Node) -> bool:
    if value.variables == gold.variables:
        return False
    if value.variables and gold.variables:
        return True
    variables = value.variables | gold.variables
    points = [dict.fromkeys(variables, Fraction(1))]
    return any(are_equal(*pair) for pair in _evaluate_pairs(value, gold, points))


def _compare_constants(value: Node, gold: Node, context: ReadingContext, base: Point) -> Reason:
    try:
        one, other = evaluate(value, base), evaluate(gold, base)
    except UndefinedValueError:
        return Reason.UNPROVEN
    if are_equal(one, other):
        is_exact = isinstance(one, Fraction) and isinstance(other, Fraction)
        return (
            Reason.MATCH if is_exact or not _is_beyond_precision(value, gold) else Reason.UNPROVEN
        )
    amount, expected = convert_to_fraction(one), convert_to_fraction(other)
    if amount is None or expected is None:
        return Reason.MISMATCH
    if amount == expected:
        return Reason.UNPROVEN
    outcome = compare_amounts(amount, expected, context)
    is_exact = isinstance(one, Fraction) and isinstance(other, Fraction)
    if outcome is Reason.MISMATCH and not is_exact and not context.tolerance:
        # 5040 for 15840/π: a number beside an irrational is an estimate, perhaps a rough one.
        has_number = isinstance(one, Fraction) or isinstance(other, Fraction)
        return (
            Reason.ROUNDED
            if has_number and abs(amount - expected) < abs(expected) / 200
            else outcome
        )
    return outcome


def _is_beyond_precision(value: Node, gold: Node) -> bool:
    """Return True if a term may be lost in rounding, like the 1 of √(10²⁰⁰ + 1)."""
    terms = (
        term
        for tree in (value, gold)
        for sum_ in tree.walk()
        if sum_.op == "+"
        for term in sum_.args
    )
    sizes = [abs(evaluate(term, {})) for term in terms]
    return any(
        size and not _MIN_MAGNITUDE < size < 1 / _MIN_MAGNITUDE
        for size in map(convert_to_fraction, sizes)
    )


def compute_side_ratio(value: Node, gold: Node) -> Fraction | None:
    """Return the constant ratio between `left - right` of two relations, or None."""
    one, other = (build_node("+", chain.args[0], negate(chain.args[1])) for chain in (value, gold))
    points = _iter_points("positive", value.variables | gold.variables)
    ratios = [ratio for ratio, _ in _evaluate_pairs(build_node("/", one, other), other, points)]
    if len(ratios) > 2 and ratios[0] and all(are_equal(ratio, ratios[0]) for ratio in ratios):
        return convert_to_fraction(ratios[0])
    return None


def are_distinct_curves(value: Node, gold: Node) -> bool:
    """Return True if two equations are polynomials of one degree in the same unknowns.

    Such equations are equivalent only if they are proportional.
    """
    degrees = {
        _get_degree(normalize_formula(build_node("+", chain.args[0], negate(chain.args[1]))))
        for chain in (value, gold)
    }
    has_same_unknowns = value.variables == gold.variables and len(gold.variables) > 1
    return has_same_unknowns and degrees in ({1}, {2})


def _get_degree(node: Node) -> float:
    """Return the total degree of a polynomial in normal form, or infinity for other formulas."""
    if not node.variables or node.op == "name":
        return len(node.variables)
    if node.op == "^" and node.args[1].op == "number" and node.args[1].value.denominator == 1:
        return _get_degree(node.args[0]) * abs(int(node.args[1].value))
    degrees = [_get_degree(arg) for arg in node.args]
    return {"+": max(degrees), "*": sum(degrees)}.get(node.op, inf)


def simplify_to_rational(constant: Node) -> Node | None:
    """Return the rational value of 5! or sin(π/6), or None if it has none or is ambiguous."""
    if any(node.op == "%" or (node.op == "log" and not node.args[1:]) for node in constant.walk()):
        return None
    try:
        value = evaluate(constant, {})
    except UndefinedValueError, LimitExceededError:
        return None
    near = convert_to_fraction(value)
    if near is None or isinstance(value, Fraction):
        return None if near is None else build_number(near)
    simple = near.limit_denominator(1000)
    return (
        build_number(simple)
        if abs(simple) < 1 / _MIN_MAGNITUDE and are_equal(simple, value)
        else None
    )


def evaluate_constant(node: Node) -> Fraction | None:
    """Return the real value of a formula without variables, to 60 digits, or else None."""
    try:
        return None if node.variables else convert_to_fraction(evaluate(node, {}))
    except UndefinedValueError, LimitExceededError:
        return None


# Lists, sets, tuples, intervals and equations

_UNORDERED = ("list", "or", "set")
_ACCEPTED = (Reason.MATCH, Reason.WITHIN_TOLERANCE)
_INFINITE = Fraction(2**20_000)  # above every finite value within `limits.EXACT_BITS`
_MIRRORED = str.maketrans("<>≤≥", "><≥≤")
_ORDER_MATTERS = re.compile(r"\border\b(?<!any order)|respectively|\bsort|arrange")


def compare_trees(value: Node, gold: Node, context: ReadingContext) -> Reason:
    if value == gold:
        return Reason.MATCH
    if value.op == gold.op == "chain":
        value = _rename_function_parameters(gold, value)
        label, gold_label = (_get_label(node).partition("_")[0] for node in (value, gold))
        has_same_label = label and label == gold_label
        are_bounds = value.variables == gold.variables and all(
            map(_convert_to_intervals, (value, gold))
        )
        if not (has_same_label or are_bounds):
            return _compare_relations(value, gold, context)
    if reason := _compare_real_sets(value, gold, context) or _compare_with_equation(
        value, gold, context
    ):
        return reason
    values, golds = _get_members(value), _get_members(gold)
    if len(values) == len(golds) == 1:
        return _compare_single(_get_content(values[0]), _get_content(golds[0]), context)
    return _compare_collections(value, gold, context)


def _compare_with_equation(value: Node, gold: Node, context: ReadingContext) -> Reason | None:
    """Compare an expression with a gold equation whose left side is not a single name."""
    if not (gold.op == "chain" and gold.text == "=" and value.is_scalar) or _get_label(gold):
        return None
    left, right = gold.args
    if not (left.is_scalar and right.is_scalar and gold.variables):
        return None
    if not (value.variables or right.variables):
        # `a:b = 3:8` gives a value; `x + y = 5` may be the equation of a line.
        is_label = not any(node.op == "+" for node in left.walk())
        reason = compare_scalars(value, right, context)
        is_asked = is_label and (left.op in ("*", "/", "abs") and left.args[0].op != "number")
        return reason if is_asked or reason is Reason.MISMATCH else None
    if gold.variables - value.variables == {"y"} and value.variables == {"x"}:  # 6/x for xy = 6
        substitution = {Node("name", text="y"): value}
        if "equation" not in context.question.request:
            return compare_scalars(
                left.substitute(substitution), right.substitute(substitution), context
            )
    return None


def _compare_real_sets(value: Node, gold: Node, context: ReadingContext) -> Reason | None:
    """Compare unions and differences of intervals, at each endpoint and between endpoints."""
    sets = [_get_content(node) for node in (value, gold)]
    has_inequality = any(node.op in ("chain", "or") for node in (value, gold))
    if not (has_inequality or any(node.op in ("∪", "∖") for node in sets)):
        return None
    endpoints = [_get_endpoints(node) for node in sets]
    if None in endpoints or all(node.op == "set" for node in sets):
        return None
    points = sorted({point for side in endpoints for point in side or ()})
    if any((right - left) * 100 < max(abs(left), Fraction(1)) for left, right in pairwise(points)):
        return None  # one endpoint may be a rounding of another
    probes = [*points, *((left + right) / 2 for left, right in pairwise(points))]
    probes = [point for point in probes if abs(point) < _INFINITE]
    is_same_set = all(_contains(sets[0], point) == _contains(sets[1], point) for point in probes)
    if not is_same_set:
        return Reason.MISMATCH
    # A union of many overlapping intervals is a list of guesses.
    return Reason.MATCH if len(points) <= len(endpoints[1] or ()) + 1 else Reason.UNPROVEN


def _evaluate_endpoint(node: Node) -> Fraction | None:
    if node in (INFINITY, negate(INFINITY)):
        return _INFINITE if node == INFINITY else -_INFINITE
    return evaluate_constant(node) if node.is_scalar else None


def _get_endpoints(node: Node) -> list[Fraction] | None:
    """Return the endpoints of a set of real numbers, or None if `node` is not one."""
    if node.op in ("∪", "∖"):
        sides = [_get_endpoints(arg) for arg in node.args]
        return None if None in sides else [point for side in sides for point in side or ()]
    if node.op != "set" and not (node.op in BRACKETS and len(node.args) == 2):
        return None
    points = [point for arg in node.args if (point := _evaluate_endpoint(arg)) is not None]
    is_valid = len(points) == len(node.args) and (node.op == "set" or points[0] < points[1])
    return points if is_valid else None


def _contains(node: Node, point: Fraction) -> bool:
    if node.op == "∪":
        return any(_contains(arg, point) for arg in node.args)
    if node.op == "∖":
        return _contains(node.args[0], point) and not _contains(node.args[1], point)
    endpoints = _get_endpoints(node) or []
    if node.op == "set":
        return point in endpoints
    low, high = endpoints
    return (
        low < point < high
        or (point, node.op[0]) == (low, "[")
        or (point, node.op[1]) == (high, "]")
    )


def canonicalize_structure(node: Node, context: ReadingContext) -> Node:
    """Return one form for answers that are graded alike: `x = 5` and `5`; `3, 2` and `2, 3`."""
    members = _get_members(node)
    contents = [_get_content(member) for member in members]
    if (
        node.op == "set"
        or any(c.variables for c in contents)
        or len({*map(_get_label, members)}) > 1
    ):
        return node
    if len(contents) == 1:
        return contents[0]
    is_ordered = _ORDER_MATTERS.search(context.question.request)
    return build_node(
        "list", *(contents if is_ordered else sorted(map(normalize_formula, contents)))
    )


def _rename_function_parameters(gold: Node, value: Node) -> Node:
    """Rewrite `f(m) = 2m` as `f(n) = 2n`, if `gold` uses that parameter."""
    value_head, gold_head = value.args[0], gold.args[0]
    if not (
        value_head.op == gold_head.op == "head" and len(value_head.args) == len(gold_head.args)
    ):
        return value
    if (value.variables - value_head.variables) & gold_head.variables:
        return value
    return value.substitute(dict(zip(value_head.args, gold_head.args, strict=True)))


def _get_label(node: Node) -> str:
    """Return the `x` of `x = 5`, `f(x) = 2x`, `x ∈ [0, 1]` or `(x, y) = (1, 2)`."""
    if node.op != "chain" or node.text.strip("=≈∈"):
        return ""
    left = node.args[0]
    if left.op == "ratio" and all(arg.op == "name" for arg in left.args):
        return ":".join(arg.text for arg in left.args)
    if left.op == "()" and all(arg.op == "name" for arg in left.args):
        return ",".join(arg.text for arg in left.args)
    is_change = left.op == "*" and left.args[0].text == "Delta" and len(left.args) == 2
    if is_change or (left.op == "^" and node.args[-1].op == "matrix"):
        return "".join(sorted(left.variables))
    is_defined = left.op == "head" or (
        left.op == "name" and left.text not in node.args[-1].variables
    )
    return left.text if is_defined else ""


def _get_content(node: Node) -> Node:
    """Return a statement's value without its label, and an inequality as intervals."""
    if (
        node.op == "chain"
        and not node.text.strip("=≈∈")
        and (_get_label(node) or not node.variables)
    ):
        exact = node.text.rstrip("≈") or ("≈" if _get_label(node) else "")
        return node.args[len(exact)]
    return _convert_to_intervals(node) or node


def remove_label(node: Node) -> Node:
    """Return the 5 of `x = 5`, and any other formula as it is."""
    return _get_content(node) if _get_label(node) else node


def is_solved(relation: Node) -> bool:
    """Return True for an inequality whose only unknown stands alone, as in `1 < x ≤ 2`."""
    return _convert_to_intervals(relation) is not None


def _convert_to_intervals(node: Node) -> Node | None:
    if node.op == "or":
        parts = [_convert_to_intervals(arg) for arg in node.args]
        if any(parts):  # a < 0 or a = 1
            parts = [
                part
                or (build_node("set", arg.args[1]) if _get_label(arg) and arg.text == "=" else None)
                for part, arg in zip(parts, node.args, strict=True)
            ]
        return (
            build_node("∪", *filter(None, parts))
            if all(parts) and len(node.variables) == 1
            else None
        )
    if node.op != "chain" or len(node.variables) != 1:
        return None
    relations, sides = node.text, node.args
    if not relations.strip(">≥"):
        relations, sides = relations[::-1].translate(_MIRRORED), sides[::-1]
    shape = "".join("x" if side.op == "name" else "?" if side.variables else "c" for side in sides)
    if relations == "≠" and shape == "xc":
        below, above = (
            build_node("()", negate(INFINITY), sides[1]),
            build_node("()", sides[1], INFINITY),
        )
        return build_node("∪", below, above)
    if relations.strip("<≤") or shape not in ("cx", "xc", "cxc"):
        return None
    low, opener = (sides[0], relations[0]) if shape[0] == "c" else (negate(INFINITY), "<")
    high, closer = (sides[-1], relations[-1]) if shape[-1] == "c" else (INFINITY, "<")
    return build_node("(["[opener == "≤"] + ")]"[closer == "≤"], low, high)


def _get_members(node: Node) -> list[Node]:
    """Return the alternatives that a formula lists, with `±` expanded."""
    content = _get_content(node)
    if content.op in _UNORDERED:
        return [member for arg in content.args for member in _get_members(arg)]
    if sum(part.op == "±" for part in node.walk()) == 1:
        return [_resolve_sign(node, plus=True), _resolve_sign(node, plus=False)]
    return [node]


def _resolve_sign(node: Node, *, plus: bool) -> Node:
    if node.op == "±":
        return node.args[0] if plus else negate(node.args[0])
    return node._replace(args=tuple(_resolve_sign(arg, plus=plus) for arg in node.args))


def _compare_single(value: Node, gold: Node, context: ReadingContext) -> Reason:
    if any(part.op == "±" for part in (*value.walk(), *gold.walk())):
        return Reason.UNPROVEN
    if value.is_scalar and gold.is_scalar:
        return compare_scalars(value, gold, context)
    if {value.op, gold.op} == {"()", "matrix"}:
        value, gold = _convert_to_tuple(value), _convert_to_tuple(gold)
    if value.op in BRACKETS and gold.op in BRACKETS:
        outcome = _compare_ordered(value.args, gold.args, context)
        if value.op == gold.op or outcome not in _ACCEPTED:
            return outcome
        # (1, 2) and [1, 2] may be one vector.
        return Reason.UNPROVEN if {value.op, gold.op} == {"()", "[]"} else Reason.MISMATCH
    if value.op == gold.op == "matrix" and len(value.args) == len(gold.args):
        return _compare_ordered(value.args, gold.args, context)
    if value.op == gold.op == "ratio" and len(value.args) == len(gold.args):
        shares = [
            [build_node("/", term, node.args[0]) for term in node.args] for node in (value, gold)
        ]
        return _compare_ordered(shares[0], shares[1], context)
    if value.op == gold.op == "∪" and len(value.args) == len(gold.args):
        return _compare_unordered(value.args, gold.args, context)
    return Reason.UNPROVEN


def _convert_to_tuple(node: Node) -> Node:
    """Return a column vector as a tuple of its coordinates."""
    is_column = node.op == "matrix" and all(len(row.args) == 1 for row in node.args)
    return build_node("()", *(row.args[0] for row in node.args)) if is_column else node


def _compare_collections(value: Node, gold: Node, context: ReadingContext) -> Reason:
    values, golds = _get_members(value), _get_members(gold)
    if not (values and golds):  # the empty set
        return Reason.MISMATCH if values or golds else Reason.MATCH
    if len(values) == 1 or len(golds) == 1:
        reason = _compare_one_with_many(values, golds, context)
        # One value is incomplete for ±7.
        is_incomplete = (
            len(values) == 1 and _get_content(values[0]).is_scalar and not value.variables
        )
        if reason is Reason.UNPROVEN and is_incomplete and _get_content(gold).op == "±":
            return Reason.MISMATCH
        if _has_uncertainty(gold) or _has_uncertainty(value):
            return Reason.UNPROVEN
        return reason
    outcome = _compare_unordered(values, golds, context)
    if outcome not in _ACCEPTED or _compare_ordered(values, golds, context) in _ACCEPTED:
        return outcome
    if all(map(_get_label, values + golds)):
        return outcome
    # The same values in another order. That matters for `x = 1, y = 2`, but not for roots.
    names = {_get_label(member).partition("_")[0] for member in values + golds} - {""}
    is_ordered = len(names) > 1 or (
        gold.op == "list" and _ORDER_MATTERS.search(context.question.request)
    )
    return Reason.UNPROVEN if is_ordered else outcome


def _has_uncertainty(node: Node) -> bool:
    """Return True for a measurement such as 5.2 ± 0.1, which may stand for its central value."""
    content = _get_content(node)
    if [arg.op for arg in content.args] != ["number", "±"] or content.op != "+":
        return False
    center, error = content.args[0], content.args[1].args[0]
    return error.op == "number" and error.value < abs(center.value)


def _compare_one_with_many(
    values: list[Node], golds: list[Node], context: ReadingContext
) -> Reason:
    one, many = (values, golds) if len(values) == 1 else (golds, values)
    if (content := _get_content(one[0])).op == "()":  # (1, 2) for x = 1, y = 2
        names = _get_label(one[0]).split(",")
        if sorted(names) == sorted(map(_get_label, many)):
            many = sorted(many, key=lambda member: names.index(_get_label(member)))
        outcome = _compare_ordered(content.args, many, context)
        return outcome if outcome in _ACCEPTED and all(map(_get_label, many)) else Reason.UNPROVEN
    if len(values) > 1:
        is_wrong = all(compare_trees(v, golds[0], context) is Reason.MISMATCH for v in values)
        return Reason.MISMATCH if is_wrong and context.question else Reason.SEVERAL_CANDIDATES
    # A gold's list may be of alternatives, so a value that is on it is not safely wrong.
    outcomes = {compare_trees(values[0], gold, context) for gold in golds}
    return Reason.MISMATCH if outcomes == {Reason.MISMATCH} else Reason.UNPROVEN


def _combine_all(outcomes: Iterable[Reason]) -> Reason:
    """Return a mismatch if any outcome is one, or else the least certain outcome."""
    seen = set(outcomes)
    if Reason.MISMATCH in seen:
        return Reason.MISMATCH
    return min(seen - {*_ACCEPTED} or seen - {Reason.MATCH} or {Reason.MATCH})


def _combine_any(outcomes: Iterable[Reason]) -> Reason:
    best = Reason.MISMATCH
    for outcome in outcomes:
        if outcome in _ACCEPTED:
            return outcome
        best = best if outcome is Reason.MISMATCH else outcome
    return best


def _compare_ordered(
    values: Sequence[Node], golds: Sequence[Node], context: ReadingContext
) -> Reason:
    if len(values) != len(golds):
        return Reason.MISMATCH
    return _combine_all(compare_trees(v, g, context) for v, g in zip(values, golds, strict=True))


def _compare_unordered(
    values: Sequence[Node], golds: Sequence[Node], context: ReadingContext
) -> Reason:
    table = [[_compare_members(value, gold, context) for gold in golds] for value in values]
    columns = [[row[index] for row in table] for index in range(len(golds))]
    outcome = _combine_all(map(_combine_any, table + columns))
    # 1, 1, 2 and 1, 2, 2 have the same members.
    has_repeats = any(sum(cell in _ACCEPTED for cell in line) > 1 for line in table + columns)
    if (
        outcome in _ACCEPTED
        and has_repeats
        and _compare_ordered(values, golds, context) not in _ACCEPTED
        and sorted(map(normalize_formula, values)) != sorted(map(normalize_formula, golds))
    ):
        return Reason.UNPROVEN
    return outcome


def _compare_members(value: Node, gold: Node, context: ReadingContext) -> Reason:
    labels = _get_label(value), _get_label(gold)
    if value.op == gold.op == "chain" and not all(labels):
        return compare_trees(value, gold, context)
    if all(labels) and labels[0].partition("_")[0] != labels[1].partition("_")[0]:
        outcome = compare_trees(_get_content(value), _get_content(gold), context)
        return outcome if outcome is Reason.MISMATCH else Reason.UNPROVEN
    return compare_trees(_get_content(value), _get_content(gold), context)


def _compare_relations(value: Node, gold: Node, context: ReadingContext) -> Reason:
    """Compare two relations side by side, or as multiples of each other."""
    mirrored = Node("chain", value.args[::-1], value.text[::-1].translate(_MIRRORED))
    for form in (value, mirrored):
        if form.text != gold.text:
            continue
        if _compare_ordered(form.args, gold.args, context) is Reason.MATCH:
            return Reason.MATCH
        if len(form.args) > 2 and set(gold.text) in ({"<"}, {">"}) and {*form.args} == {*gold.args}:
            return Reason.MISMATCH  # the same terms in another order
        if len(form.args) == 2 and all(side.is_scalar for side in form.args + gold.args):
            ratio = compute_side_ratio(form, gold) if form.variables else None
            if ratio and (ratio > 0 or gold.text == "="):
                return Reason.MATCH
            if gold.text != "≈" and not ratio and are_distinct_curves(form, gold):
                return Reason.MISMATCH
    return Reason.UNPROVEN


class Formula(NamedTuple):
    tree: Node
    unit: Unit | None = None
    as_decimal: Quantity | None = None  # `1,3` is a list, or else 1.3

    @property
    def has_variables(self) -> bool:
        return bool(self.tree.variables)

    @property
    def is_symbolic(self) -> bool:
        """False for what is better read as prose with numbers: "76 - 25 = 51", "5 or 6"."""
        if self.tree.op == "text":
            return "\\" in self.tree.text
        return self.tree.op not in ("chain", "or") or bool(self.tree.variables)
