"""Evaluate formulas, exactly while rational and otherwise to 80 digits, and normalize them."""

import math
import operator
import threading
from collections import defaultdict
from collections.abc import Callable, Mapping
from fractions import Fraction
from functools import reduce
from math import floor
from typing import Any

from voirdire.answers import limits
from voirdire.answers.maths.syntax import STRUCTURES, Node, build_node, build_number

Number = Any  # a Fraction, or one of mpmath's real or complex numbers

_DIGITS = 80
_EPSILON = 1e-65  # a relative difference below this is rounding error
_MAX_ARGUMENT = 10**6
_MPMATH_NAMES = {"arcsin": "asin", "arccos": "acos", "arctan": "atan", "lg": "log10"}
_per_thread = threading.local()


class UndefinedValueError(Exception):
    """The formula has no value at the point."""


def _get_mp_context() -> Any:
    """Return this thread's mpmath context; its functions change the precision while they run."""
    if not hasattr(_per_thread, "context"):
        import mpmath  # slow to import, and rational arithmetic does without it

        _per_thread.context = mpmath.MPContext()
        _per_thread.context.dps = _DIGITS
    return _per_thread.context


def _convert_to_mp(value: Number) -> Number:
    return (
        _get_mp_context().mpf(value.numerator) / value.denominator
        if isinstance(value, Fraction)
        else value
    )


def are_equal(one: Number, other: Number) -> bool:
    if isinstance(one, Fraction) and isinstance(other, Fraction):
        return one == other
    one, other = _convert_to_mp(one), _convert_to_mp(other)
    if _get_mp_context().isinf(one) or _get_mp_context().isinf(other):
        return bool(one == other)
    return bool(abs(one - other) <= _EPSILON * max(abs(one), abs(other)))


def convert_to_fraction(value: Number) -> Fraction | None:
    """Return a real, finite `value` to 60 digits, or None for any other."""
    if isinstance(value, Fraction):
        return value
    if (
        value.imag
        or not _get_mp_context().isfinite(value)
        or abs(_get_mp_context().mag(value or 1)) > limits.EXACT_BITS
    ):
        return None
    return Fraction(_get_mp_context().nstr(value.real, 60))


def evaluate(node: Node, point: Mapping[str, Fraction]) -> Number:
    """Evaluate `node`. `point` maps each variable, and "log" for the default base, to a value."""
    if node.op == "number":
        return node.value
    if node.op == "name":
        return point[node.text]
    if node.op == "±" or node.op in STRUCTURES:
        raise UndefinedValueError
    args = [evaluate(arg, point) for arg in node.args]
    if node.op == "log" and len(args) == 1 and "log" in point:
        args.append(point["log"])
    try:
        value = (
            _OPERATIONS[node.op](*args)
            if node.op in _OPERATIONS
            else _apply_function(node.op, *args)
        )
    except (ArithmeticError, ValueError, TypeError) as error:
        raise UndefinedValueError from error
    if isinstance(value, Fraction):
        _check_bits(_count_bits(value))
    elif _get_mp_context().isnan(value):
        raise UndefinedValueError
    return value


def _count_bits(value: Fraction) -> int:
    return max(value.numerator.bit_length(), value.denominator.bit_length())


def _check_bits(bits: float) -> None:
    if bits > limits.EXACT_BITS:
        raise limits.LimitExceededError


def _combine(op: Callable[[Number, Number], Number], one: Number, other: Number) -> Number:
    if isinstance(one, Fraction) and isinstance(other, Fraction):
        return op(one, other)
    return op(_convert_to_mp(one), _convert_to_mp(other))


def _add(one: Number, other: Number) -> Number:
    # Without this, √2·√2 - 2 would be a rounding error and not zero.
    return Fraction(0) if are_equal(one, -other) else _combine(operator.add, one, other)


def _multiply(one: Number, other: Number) -> Number:
    return _combine(operator.mul, one, other)


def _divide(one: Number, other: Number) -> Number:
    return _combine(operator.truediv, one, other)


def _compute_power(base: Number, exponent: Number) -> Number:
    if abs(exponent) > _MAX_ARGUMENT:
        raise limits.LimitExceededError
    if isinstance(base, Fraction) and isinstance(exponent, Fraction):
        _check_bits((_count_bits(base) - 1) * abs(float(exponent)))
        if exponent.denominator == 1:
            return base**exponent.numerator
        if base < 0 and exponent.denominator % 2:  # the real cube root
            return (-1) ** (exponent.numerator % 2) * _compute_power(-base, exponent)
    elif base and _get_mp_context().isfinite(_convert_to_mp(base)):
        _check_bits(
            (abs(_get_mp_context().mag(_convert_to_mp(base))) - 2) * abs(_convert_to_mp(exponent))
        )
    return _get_mp_context().power(_convert_to_mp(base), _convert_to_mp(exponent))


def _compute_factorial(value: Number) -> Number:
    if abs(value) > limits.DIGITS:
        raise limits.LimitExceededError
    if isinstance(value, Fraction) and value.denominator == 1:
        return Fraction(math.factorial(value.numerator))
    return _get_mp_context().factorial(_convert_to_mp(value))


def _compute_binomial(n: Number, k: Number) -> Number:
    if all(isinstance(x, Fraction) and x.denominator == 1 for x in (n, k)):
        _check_bits(float(min(k, n - k)) * _count_bits(n) / 4)
        return Fraction(math.comb(int(n), int(k)))
    return _divide(
        _compute_factorial(n), _multiply(_compute_factorial(k), _compute_factorial(_add(n, -k)))
    )


def _build_rounding(rounding: Callable[[Fraction], int]) -> Callable[[Number], Number]:
    def round_value(value: Number) -> Number:
        exact = convert_to_fraction(value)
        if exact is None:
            raise UndefinedValueError
        return Fraction(rounding(exact))

    return round_value


def _apply_function(name: str, *args: Number) -> Number:
    if not name.startswith("l") and abs(args[0]) > _MAX_ARGUMENT:
        raise limits.LimitExceededError
    value = getattr(_get_mp_context(), _MPMATH_NAMES.get(name, name))(*map(_convert_to_mp, args))
    is_rounding_error = name != "exp" and abs(value) < _EPSILON < abs(args[0])  # sin π
    return Fraction(0) if is_rounding_error else value


_OPERATIONS: dict[str, Callable[..., Number]] = {
    "+": lambda *terms: reduce(_add, terms),
    "*": lambda *factors: reduce(_multiply, factors),
    "/": _divide,
    "^": _compute_power,
    "root": lambda value, index: _compute_power(value, _divide(Fraction(1), index)),
    "!": _compute_factorial,
    "binom": _compute_binomial,
    "%": lambda value: _divide(value, Fraction(100)),
    "°": lambda value: _get_mp_context().radians(_convert_to_mp(value)),
    "abs": abs,
    "max": lambda *values: max(values, key=_convert_to_mp),
    "min": lambda *values: min(values, key=_convert_to_mp),
    "floor": _build_rounding(math.floor),
    "ceil": _build_rounding(math.ceil),
    "pi": lambda: +_get_mp_context().pi,
    "e": lambda: +_get_mp_context().e,
    "i": lambda: _get_mp_context().j,
    "∞": lambda: _get_mp_context().inf,
}


# Normal form

_Powers = tuple[tuple[Node, Fraction], ...]
_Sum = dict[_Powers, Fraction]

_MAX_TERMS = 40
_MAX_TRIAL_DIVISOR = 1000
_I = Node("i")


class _ExpansionLimitError(Exception):
    """The expansion has too many terms or digits."""


def normalize_formula(node: Node) -> Node:
    """Return the normal form, in which equal formulas such as √18 and 3√2 are identical.

    It is a sum of terms, each a rational times powers of atoms. An atom is a prime under a root,
    a name, or a part that does not expand, such as sin x.
    """
    if node.op in STRUCTURES:
        return node._replace(args=tuple(map(normalize_formula, node.args)))
    try:
        return _build_sum_node(_expand(node))
    except _ExpansionLimitError, ZeroDivisionError:
        return node


def _expand(node: Node) -> _Sum:
    op, args = node.op, node.args
    if op == "number":
        return _build_term(node.value, {})
    if op == "+":
        return _add_sums([_expand(arg) for arg in args])
    if op == "*":
        return reduce(_multiply_sums, map(_expand, args))
    if op == "/":
        return _multiply_sums(_expand(args[0]), _raise_sum(_expand(args[1]), Fraction(-1)))
    parts = tuple(map(normalize_formula, args))
    if op in ("^", "root") and parts[1].op == "number":
        exponent = parts[1].value if op == "^" else 1 / parts[1].value
        return _raise_sum(_expand(parts[0]), exponent)
    return _build_term(Fraction(1), {node._replace(args=parts): Fraction(1)})


def _build_term(factor: Fraction, powers: dict[Node, Fraction]) -> _Sum:
    """Build one term, moving integer powers of numbers and of i into its factor."""
    kept = {}
    for atom, power in powers.items():
        if atom.op == "number" and atom.value > 0:
            factor, power = factor * _raise_exactly(atom.value, floor(power)), power % 1
        elif atom == _I and power.denominator == 1:
            factor, power = factor * (-1 if power % 4 >= 2 else 1), power % 2
        if power:
            kept[atom] = power
    if max(abs(factor.numerator), factor.denominator).bit_length() > limits.DIGITS:
        raise _ExpansionLimitError
    return {tuple(sorted(kept.items())): factor} if factor else {}


def _raise_exactly(base: Fraction, exponent: int) -> Fraction:
    if max(abs(base.numerator), base.denominator).bit_length() * abs(exponent) > limits.EXACT_BITS:
        raise _ExpansionLimitError
    return base**exponent


def _add_sums(sums: list[_Sum]) -> _Sum:
    total: _Sum = defaultdict(Fraction)
    for powers, factor in (term for terms in sums for term in terms.items()):
        total[powers] += factor
    return {powers: factor for powers, factor in total.items() if factor}


def _multiply_sums(one: _Sum, other: _Sum) -> _Sum:
    if len(one) * len(other) > _MAX_TERMS:
        raise _ExpansionLimitError
    products = []
    for powers, factor in one.items():
        for other_powers, other_factor in other.items():
            merged = defaultdict(Fraction, powers)
            for atom, power in other_powers:
                merged[atom] += power
            products.append(_build_term(factor * other_factor, merged))
    return _add_sums(products)


def _raise_sum(base: _Sum, exponent: Fraction) -> _Sum:
    is_integer = exponent.denominator == 1
    if len(base) == 1:
        [(powers, factor)] = base.items()
        raised = defaultdict(Fraction, {atom: power * exponent for atom, power in powers})
        if is_integer:
            return _build_term(_raise_exactly(factor, exponent.numerator), raised)
        if factor > 0 and all(atom.op == "number" for atom, _ in powers):  # √(x²) is not x
            for integer, sign in ((factor.numerator, 1), (factor.denominator, -1)):
                for prime in _find_prime_factors(integer):
                    raised[build_number(prime)] += sign * exponent
            return _build_term(Fraction(1), raised)
    if is_integer and 0 < exponent <= _MAX_TERMS:
        return reduce(_multiply_sums, [base] * exponent.numerator)
    # Kept as one atom, so that the root of a root is not taken apart.
    tree = _build_sum_node(base)
    if is_integer and base:
        return _build_term(Fraction(1), {tree: exponent})
    return _build_term(Fraction(1), {_build_power_node(tree, exponent): Fraction(1)})


def _find_prime_factors(integer: int) -> list[int]:
    factors = []
    for divisor in range(2, min(integer, _MAX_TRIAL_DIVISOR)):
        while integer % divisor == 0:
            factors.append(divisor)
            integer //= divisor
    return [*factors, integer] if integer > 1 else factors


def _build_sum_node(terms: _Sum) -> Node:
    products = [_build_term_node(*term) for term in sorted(terms.items(), reverse=True)]
    return (
        build_node("+", *products) if products[1:] else products[0] if products else build_number(0)
    )


def _build_term_node(powers: _Powers, factor: Fraction) -> Node:
    roots: dict[Fraction, Fraction] = defaultdict(lambda: Fraction(1))
    for atom, power in powers:
        if atom.op == "number":
            roots[power] *= atom.value  # √2·√3 is written √6
    above = [_build_power_node(build_number(value), power) for power, value in roots.items()]
    above += [
        _build_power_node(atom, power)
        for atom, power in powers
        if power > 0 and atom.op != "number"
    ]
    below = [_build_power_node(atom, -power) for atom, power in powers if power < 0]
    numerator = _build_product_node(
        above if above and factor == 1 else [build_number(factor), *above]
    )
    return build_node("/", numerator, _build_product_node(below)) if below else numerator


def _build_product_node(factors: list[Node]) -> Node:
    return build_node("*", *factors) if factors[1:] else factors[0]


def _build_power_node(base: Node, power: Fraction) -> Node:
    if power.numerator == 1:
        return base if power == 1 else build_node("root", base, build_number(power.denominator))
    return build_node("^", base, build_number(power))
