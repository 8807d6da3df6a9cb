"""Formulas as trees: the tokenizer, a recursive-descent parser and the formatter.

From the loosest binding to the tightest:

list       a, b and c          statement  a < b ≤ c        union  a ∪ b
ratio      a : b               sum        a + b ± c        product  a * b / c, 2ab
power      a ^ b, a!, a°       primary    numbers, names, brackets, fractions, functions
"""

import re
import unicodedata
from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import NamedTuple

from voirdire.answers import limits
from voirdire.answers.numbers.numerals import format_number, parse_repeating_decimal
from voirdire.answers.patterns import split_words

RELATIONS = ("=", "<", ">", "≤", "≥", "≠", "∈", "≈")
BRACKETS = ("()", "[]", "(]", "[)")  # tuples and intervals, which `(1, 2)` does not tell apart
# Operators that contain values and have no value themselves.
STRUCTURES = ("list", "or", "set", "∪", "∖", "ratio", "matrix", "chain", "head", "text", *BRACKETS)


class Node(NamedTuple):
    """An operator with its arguments, or a leaf: a `number`, a `name` or unparsed `text`.

    A `chain` is `a < b ≤ c`, with its relations in `text`. A `head` is the `f(x)` of `f(x) = ...`.
    """

    op: str
    args: tuple[Node, ...] = ()
    text: str = ""
    value: Fraction = Fraction(0)

    def walk(self) -> Iterator[Node]:
        yield self
        for arg in self.args:
            yield from arg.walk()

    def substitute(self, parts: dict[Node, Node]) -> Node:
        return parts.get(self) or self._replace(args=tuple(a.substitute(parts) for a in self.args))

    @property
    def variables(self) -> frozenset[str]:
        return frozenset(node.text for node in self.walk() if node.op == "name")

    @property
    def is_scalar(self) -> bool:
        return not any(node.op in STRUCTURES for node in self.walk())


def build_number(value: int | Fraction) -> Node:
    return Node("number", value=Fraction(value))


def build_node(op: str, *args: Node) -> Node:
    return Node(op, args)


def negate(node: Node) -> Node:
    return (
        build_number(-node.value)
        if node.op == "number"
        else build_node("*", build_number(-1), node)
    )


INFINITY = Node("∞")


# Tokenizer


class FormulaSyntaxError(Exception):
    """The text is not a formula that can be parsed unambiguously."""


FUNCTIONS = split_words(
    "sin cos tan cot sec csc arcsin arccos arctan sinh cosh tanh ln log lg exp abs"
)
GREEK = split_words(
    """alpha beta gamma delta epsilon zeta eta theta kappa lambda mu nu xi rho sigma tau phi chi psi
    omega Gamma Delta Theta Lambda Sigma Phi Psi Omega ell hbar"""
)
_VARIADIC_FUNCTIONS = split_words("max min")
WORDS = (
    FUNCTIONS
    | _VARIADIC_FUNCTIONS
    | GREEK
    | split_words("sqrt pi inf infty infinity and or floor ceil")
)
_SHORT_PROSE = split_words(
    """is of to in so we be it as at by if on an no he do my up me us ate eat day
    the for all are was not but has any its per yes let get can you one two six ten"""
)


def _get_greek_name(letter: str) -> str:
    name = unicodedata.name(letter).split()[-1]
    return name.title() if letter.isupper() else name.lower()


_SPELLINGS = {
    "*": r"× · ⋅ \times \cdot \ast",
    "/": r"÷ \div",
    "^": "**",
    "±": r"\pm +/-",
    "<": r"\lt",
    ">": r"\gt",
    "≤": r"<= ⩽ \le \leq \leqslant",
    "≥": r">= ⩾ \ge \geq \geqslant",
    "≠": r"\ne \neq",
    "≈": r"\approx",
    "∈": r"\in",
    "∪": r"\cup \bigcup",
    "∞": r"inf infty infinity \infty",
    "∅": r"\emptyset \varnothing",
    "|": r"\mid \vert \lvert \rvert",
    "%": r"\%",
    ",": ";",
    "°": r"\degree",
    "⌊": r"\lfloor",
    "⌋": r"\rfloor",
    "⌈": r"\lceil",
    "⌉": r"\rceil",
    r"\{": r"\lbrace",
    r"\}": r"\rbrace",
    "frac": r"\frac \dfrac \tfrac \cfrac",
    "binom": r"\binom \dbinom \tbinom",
    "sqrt": "√",
    "pi": "π",
    "∓": r"\mp",
    "∖": r"\setminus \backslash",
    "hbar": "ħ ℏ",
    "phi": r"φ ϕ \varphi",
    "epsilon": r"ε ϵ \varepsilon",
    "lambda": "λ",
    "or": r"\lor \vee",
    **{_get_greek_name(letter): letter for letter in "αβγδζηθκμνξρστχψωΓΔΘΣΦΨΩ"},
}
_TOKEN_OF = {form: token for token, forms in _SPELLINGS.items() for form in forms.split()} | {
    f"\\{word}": word for word in WORDS - {"inf", "infty"}
}
_FROM_SUPERSCRIPT = str.maketrans("⁻⁺⁰¹²³⁴⁵⁶⁷⁸⁹ⁿ", "-+0123456789n")
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in {
        r"(?<=\d)(?:\{,\}|,\\!|\\,)(?=\d{3})": "",
        r"\^ *(?:\\circ|\{ *\\circ *\})| degrees\b": "°",
        r"\^ *\{? *(?:st|nd|rd|th) *\}?": "",
        r"\{([^{}]*)\\over(?![a-z])([^{}]*)\}": r"\\frac{\1}{\2}",
        r"(\.\d{0,6}?)(\d{1,6}?)\2{2,}+(?:\.\.\.|…| *\\[lc]?dots)": r"\1\\overline{\2}",
        r"\A *[fg]\^\{-1\}(?=\([a-z]\) *=)": "F",  # the name of a function is not compared
        r"\A[ $]*(?:\\d?frac\{ *d *([a-z]) *\}\{ *d *[a-z] *\}|d([a-z])/d[a-z])(?= *=)": r"\1\2'",
        r"<sup>([^<]*)</sup>": r"^{\1}",
        r"(?s)[(\[] *\\begin\{array\}\{\w+\}(.*?)\\end\{array\} *[)\]]": (
            r"\\begin{pmatrix}\1\\end{pmatrix}"
        ),
        r"\\(begin|end)\{[pb]matrix\}": r" \\\1matrix ",
        r"(?<=[)\]]) *U *(?=[(\[])": "∪",
        r"(?<![\d)])!=|\\not *=": "≠",
        r"\bC_\{? *(\d+|[mn]) *\}?\^\{? *(\d+|[kmr]) *\}?": r"\\binom{\1}{\2}",
        r"\\?\b(arc)?tg\b": r" \1tan ",
        r"\\?\bctg\b": " cot ",
        r"(?:\bm *)?(?:\\angle|∠) *([A-Z]{1,3}|\d)\b": r" m_{\1}",
        r"\\triangle|△": " ",
        "(?<=[①-⑨]) *(?=[①-⑨])": ",",
        "∛|³√": r" \\sqrt[3]",
        "∜|⁴√": r" \\sqrt[4]",
        "或者?": " or ",
        "[和且]": " and ",
        r"\b(?:np|math|sympy)\.(?=[a-z])": "",
        r"\b(?:a|arc )(sin|cos|tan)(?=\()": r"arc\1",
        r"\\(?:vec|hat|overrightarrow|boldsymbol|mathcal) *\{ *([a-zA-Z]) *\}": r" \1",
        r"\\(?:vec|hat) ": " ",
        r"\\([ij])math": r"\1",
        r"(?<=[a-zA-Z])\^\{? *\\prime *\}?": "'",
        r"\\begin\{cases\}|\\end\{cases\}": " ",
        r"\\langle|⟨": "(",
        r"\\rangle|⟩": ")",
        r"\\mathbb *(?:\{ *R *\}|R)|ℝ|\b[Aa]ll real(?:s| numbers)": r"(-∞,∞)",
        r"(?i)\A *(?:no (?:real )?(?:solutions?|roots?)(?: exists?)?|(?:the )?empty set) *\Z": "∅",
        r"\$|\\[,!]|~|&(?= *=)|(?<![a-zA-Z])rad(?:ians?)? *\Z": " ",
    }.items()
]
_TOKEN = re.compile(
    r"""\d*\.\d*\\overline\{\d+\} | \d*\.?\d+ (?:[eE][-+]?\d{2,}|e-?\d(?![\w^]))?
      | \\[a-zA-Z]+ | \\[{}\\%] | [a-zA-Z]+ | \*\* | [<>]= | \+/- | \S""",
    re.VERBOSE,
)
_THOUSANDS = re.compile(r"(?<![\d.,])[1-9]\d{0,2}(?:,\d{3})+(?!,?\d)")


def is_prose(word: str) -> bool:
    """Return True if `word` is a word, and not a function or a product such as `xy`."""
    return word not in WORDS and (
        len(word) > 3 or word.lower() in _SHORT_PROSE or not word.isascii()
    )


def tokenize(text: str) -> list[str]:
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    text = re.sub("[⁻⁺⁰¹²³⁴-⁹ⁿ]+", lambda run: f"^{{{run[0].translate(_FROM_SUPERSCRIPT)}}}", text)
    text = re.sub("[₀-₉]+", lambda run: f"_{{{unicodedata.normalize('NFKC', run[0])}}}", text)
    text = re.sub("[①-⑨]", lambda digit: unicodedata.normalize("NFKC", digit[0]), text)
    if "=" in text and "matrix" not in text:
        text = text.replace("\\\\", ",")  # the rows of a system of equations
    if not re.search(r"[(\[]|\\\{", text):  # in brackets, (1,234) is a pair
        text = _THOUSANDS.sub(lambda number: number[0].replace(",", ""), text)
    tokens: list[str] = []
    for token in _TOKEN.findall(text):
        if token in _TOKEN_OF or token in WORDS or not token.isalpha():
            tokens.append(_TOKEN_OF.get(token, token))
        elif is_prose(token):
            raise FormulaSyntaxError
        else:
            tokens += token
    if len(tokens) > limits.FORMULA_TOKENS:
        raise limits.LimitExceededError
    return tokens


# Parser

_CONSTANTS = {"pi": Node("pi"), "e": Node("e"), "i": Node("i"), "∞": INFINITY, "∅": Node("set")}
_FENCES = {"|": ("|", "abs"), "⌊": ("⌋", "floor"), "⌈": ("⌉", "ceil")}
_CALLS = FUNCTIONS | {"floor", "ceil"}
_FACTOR_START_TOKENS = {"(", "[", "{", "⌊", "⌈", "frac", "binom", "sqrt", "pi", *_CALLS, *GREEK}
_HEAD = re.compile(r"[a-zA-Z] \( [a-z](?: , [a-z])* \) =")
_FUNCTION_ARGUMENT = re.compile(r"\( \w+ \)")
_NUMERIC_POWER = re.compile(r"\d+ \^")
_REPEATING = re.compile(r"(\d*\.\d*)\\overline\{(\d+)\}")


def parse_formula(text: str) -> Node:
    """Parse LaTeX or plain-text mathematics.

    Raises:
        FormulaSyntaxError: `text` is not a formula.
    """
    parser = _Parser(tokenize(text))
    tree = parser.parse_list()
    parser.expect("")
    return tree


def _is_numeral(token: str) -> bool:
    return token.lstrip(".")[:1].isdecimal()


def _is_name(token: str) -> bool:
    return token in GREEK or (len(token) == 1 and token.isalpha())


def _parse_numeral(token: str) -> Fraction:
    exponent = token.lower().partition("e")[2] if "\\" not in token else ""
    if len(token) > limits.DIGITS or abs(int(exponent or 0)) > limits.DIGITS:
        raise limits.LimitExceededError
    if repeating := _REPEATING.fullmatch(token):
        return parse_repeating_decimal(*repeating.groups())
    return Fraction(token)


def _scale_matrix(factors: list[Node], matrix: Node) -> Node:
    rows = (
        row._replace(args=tuple(build_node("*", *factors, entry) for entry in row.args))
        for row in matrix.args
    )
    return build_node("matrix", *rows)


class _Parser:
    def __init__(self, tokens: list[str]) -> None:
        self._tokens = tokens[::-1]
        self._depth = 0

    def peek(self) -> str:
        return self._tokens[-1] if self._tokens else ""

    def take(self) -> str:
        return self._tokens.pop() if self._tokens else ""

    def accept(self, *tokens: str) -> str:
        return self.take() if self.peek() in tokens else ""

    def expect(self, *tokens: str) -> str:
        if self.peek() not in tokens:
            raise FormulaSyntaxError
        return self.take()

    def _peek_text(self, count: int) -> str:
        return " ".join(self._tokens[: -count - 1 : -1])

    def _parse_separated(self, item: Callable[[], Node], separator: str) -> list[Node]:
        items = [item()]
        while self.accept(separator):
            items.append(item())
        return items

    def parse_list(self) -> Node:
        items, op = [self._parse_statement()], "list"
        while self.peek() in (",", "and", "or"):
            self.accept(",")
            op = "or" if self.accept("and", "or") == "or" else op
            items.append(self._parse_statement())
        return build_node(op, *items) if items[1:] else items[0]

    def _parse_statement(self) -> Node:
        if head := _HEAD.match(self._peek_text(12)):
            name, *parameters = (t for _ in head[0].split()[:-1] if (t := self.take()).isalpha())
            sides = [Node("head", tuple(Node("name", text=p) for p in parameters), name)]
        else:
            sides = [self._parse_union()]
        relations = ""
        while relation := self.accept(*RELATIONS):
            relations += relation
            sides.append(self._parse_union())
        return Node("chain", tuple(sides), relations) if relations else sides[0]

    def _parse_union(self) -> Node:
        parts = self._parse_separated(self._parse_ratio, "∪")
        union = build_node("∪", *parts) if parts[1:] else parts[0]
        return build_node("∖", union, self._parse_ratio()) if self.accept("∖") else union

    def _parse_ratio(self) -> Node:
        terms = self._parse_separated(self._parse_sum, ":")
        return build_node("ratio" if terms[2:] else "/", *terms) if terms[1:] else terms[0]

    def _parse_sum(self) -> Node:
        terms = [self._parse_signed(self._parse_product)]
        while self.peek() in ("+", "-", "±", "∓"):
            terms.append(self._parse_signed(self._parse_product))
        return build_node("+", *terms) if terms[1:] else terms[0]

    def _parse_signed(self, operand: Callable[[], Node]) -> Node:
        signs = []
        while sign := self.accept("+", "-", "±", "∓"):
            signs.append(sign)
        node = negate(operand()) if (signs.count("-") + signs.count("∓")) % 2 else operand()
        return build_node("±", node) if "±" in signs or "∓" in signs else node

    def _parse_product(self) -> Node:
        factors, divided = [self._parse_power()], False
        while True:
            if op := self.accept("*", "/"):
                factor, divided = self._parse_signed(self._parse_power), op == "/"
                factors.append(build_node("/", build_number(1), factor) if divided else factor)
            elif self.peek() == "\\beginmatrix":
                return _scale_matrix(factors, self._parse_primary())
            elif factors[-1].op != "number" and _NUMERIC_POWER.fullmatch(self._peek_text(2)):
                factors.append(self._parse_power())  # (n - 1)2^n
            elif not self._is_factor_next():
                return build_node("*", *factors) if factors[1:] else factors[0]
            elif divided and factors[-1].args[1].op != "name":
                raise FormulaSyntaxError  # 1/2x is read both ways, and t/RC is not
            elif divided:
                factors.append(build_node("/", build_number(1), self._parse_power()))
            else:
                factors.append(self._parse_power())

    def _is_factor_next(self) -> bool:
        return self.peek() in _FACTOR_START_TOKENS or _is_name(self.peek())

    def _parse_power(self) -> Node:
        self._depth += 1
        if self._depth > limits.FORMULA_DEPTH:
            raise limits.LimitExceededError
        node = self._parse_primary()
        if suffix := self.accept("!", "°", "%"):
            node = build_node(suffix, node)
        if self.accept("^"):
            node = build_node("^", node, self._parse_signed(self._parse_power))
        self._depth -= 1
        return node

    def _parse_primary(self) -> Node:
        token = self.take()
        if _is_numeral(token):
            return self._parse_number(token)
        if token in _CONSTANTS and self.peek() != "_":
            return _CONSTANTS[token]
        if _is_name(token):
            name = token + self._parse_subscript() + self.accept("'")
            if token in ("f", "g") and _FUNCTION_ARGUMENT.fullmatch(self._peek_text(3)):
                name += "".join(self.take() for _ in range(3))  # f(x) is one unknown
            return Node("name", text=name)
        if token in _CALLS:
            return self._parse_call(token)
        if token in _VARIADIC_FUNCTIONS:
            arguments = self._parse_primary()
            if arguments.op not in ("()", "set"):
                raise FormulaSyntaxError
            return build_node(token, *arguments.args)
        if token in ("frac", "binom"):
            return build_node(
                "/" if token == "frac" else token, self._parse_argument(), self._parse_argument()
            )
        if token == "sqrt":
            index = self._parse_enclosed("]") if self.accept("[") else build_number(2)
            radicand = self._parse_primary() if _is_numeral(self.peek()) else self._parse_argument()
            return build_node("root", radicand, index)
        return self._parse_bracketed(token)

    def _parse_number(self, token: str) -> Node:
        value = _parse_numeral(token)
        mixed = re.match(r"frac \{ (\d+) \} \{ (\d+) \}", self._peek_text(7))
        if mixed and token.isdecimal() and int(mixed[1]) < int(mixed[2]):
            del self._tokens[-7:]
            value += Fraction(int(mixed[1]), int(mixed[2]))
        return build_number(value)

    def _parse_subscript(self) -> str:
        if not self.accept("_"):
            return ""
        if not self.accept("{"):
            return f"_{{{self.take()}}}"
        tokens = []
        while self.peek() not in ("}", ""):
            tokens.append(self.take())
        self.expect("}")
        return f"_{{{' '.join(tokens)}}}"

    def _parse_argument(self) -> Node:
        """Parse one argument of a command: a group, or a single character as in `\\frac34`."""
        if self.peek().isdecimal():
            first, rest = self.peek()[0], self.take()[1:]
            self._tokens += [rest] if rest else []
            return build_number(int(first))
        if self.peek() not in ("{", "(", "pi") and not _is_name(self.peek()):
            raise FormulaSyntaxError
        return self._parse_primary()

    def _parse_call(self, function: str) -> Node:
        base = [self._parse_argument()] if function == "log" and self.accept("_") else []
        power = self._parse_argument() if self.accept("^") else None
        if self.peek() in ("(", "{"):
            argument = self._parse_primary()
        else:  # sin 2x cos x
            factors = [self._parse_power()]
            while self._is_factor_next() and self.peek() not in _CALLS:
                factors.append(self._parse_power())
            argument = build_node("*", *factors) if factors[1:] else factors[0]
        if power == build_number(-1):
            if f"arc{function}" not in FUNCTIONS:
                raise FormulaSyntaxError
            return build_node(f"arc{function}", argument)
        call = build_node(function, argument, *base)
        return build_node("^", call, power) if power else call

    def _parse_enclosed(self, closer: str) -> Node:
        inside = self._parse_sum()
        self.expect(closer)
        return inside

    def _parse_bracketed(self, opener: str) -> Node:
        if opener in _FENCES:
            closer, function = _FENCES[opener]
            return build_node(function, self._parse_enclosed(closer))
        if opener in ("(", "["):
            items = self._parse_separated(self._parse_sum, ",")
            closer = self.expect(")", "]")
            if not items[1:] and opener + closer not in ("()", "[]"):
                raise FormulaSyntaxError
            return build_node(opener + closer, *items) if items[1:] else items[0]
        if opener == "{":
            items = self._parse_separated(self._parse_sum, ",")
            self.expect("}")
            return build_node("set", *items) if items[1:] else items[0]
        if opener == "\\{":
            return self._parse_set()
        if opener == "\\beginmatrix":
            rows = self._parse_separated(
                lambda: build_node("[]", *self._parse_separated(self._parse_sum, "&")), "\\\\"
            )
            self.expect("\\endmatrix")
            return build_node("matrix", *rows)
        raise FormulaSyntaxError

    def _parse_set(self) -> Node:
        if self.accept("\\}"):
            return Node("set")
        if re.fullmatch(r"[a-z] [|:]", self._peek_text(2)):  # {x | 1 < x < 2} is its condition
            del self._tokens[-2:]
            node = self.parse_list()
        elif re.match(r"[a-z] ∈ \( - ∞ , ∞ \) [|:]", self._peek_text(9)):
            del self._tokens[-9:]
            node = self.parse_list()
        else:
            node = build_node("set", *self._parse_separated(self._parse_sum, ","))
        self.expect("\\}")
        return node


# Formatter

_JOINERS = {"list": ", ", "or": " or ", "∪": " ∪ ", "∖": " ∖ ", "ratio": ":"}
_OPERATORS = {"/": "{}/{}", "^": "{}^{}", "!": "{}!", "°": "{}°", "%": "{}%", "±": "±{}"}
# By the name of the function and the number of its arguments.
_NOTATIONS = {
    ("root", 2): "sqrt[{1}]({0})",
    ("binom", 2): "\\binom{{{0}}}{{{1}}}",
    ("log", 2): "log_{{{1}}}({0})",
}


def format_formula(node: Node) -> str:
    """Format a tree as text that parses to the same value."""
    op, args = node.op, node.args
    if op == "number":
        return format_number(node.value)
    if op in ("name", "text"):
        return node.text
    if op == "+":
        return " + ".join(map(format_formula, args)).replace("+ -", "- ")
    if op == "*":
        return _format_product(args)
    if op in _OPERATORS:
        return _OPERATORS[op].format(*map(_format_operand, args))
    parts = [format_formula(arg) for arg in args]
    if notation := _NOTATIONS.get((op, len(args))):
        return notation.format(*parts).replace("sqrt[2]", "sqrt")
    return _format_structure(node, parts)


def _format_structure(node: Node, parts: list[str]) -> str:
    op = node.op
    if op in _JOINERS:
        return _JOINERS[op].join(sorted(parts) if op in ("or", "∪") else parts)
    if op in BRACKETS:
        return f"{op[0]}{', '.join(parts)}{op[1]}"
    if op == "set":
        return f"\\{{{', '.join(sorted(parts))}\\}}"
    if op == "chain":
        return parts[0] + "".join(f" {r} {p}" for r, p in zip(node.text, parts[1:], strict=True))
    if op == "matrix":
        rows = (" & ".join(map(format_formula, row.args)) for row in node.args)
        return "\\begin{pmatrix} " + " \\\\ ".join(rows) + " \\end{pmatrix}"
    return f"{node.text or op}({', '.join(parts)})" if parts else op


def _format_product(factors: tuple[Node, ...]) -> str:
    """Format a product with its rational factor split around the rest: -3*pi/4."""
    first = factors[0]
    if first.op != "number":
        return "*".join(map(_format_operand, factors))
    numerator, denominator = abs(first.value.numerator), first.value.denominator
    numerator_factors = factors[1:] if numerator == 1 else (build_number(numerator), *factors[1:])
    return (
        "-" * (first.value < 0)
        + "*".join(map(_format_operand, numerator_factors))
        + f"/{denominator}" * (denominator > 1)
    )


def _format_operand(node: Node) -> str:
    text = format_formula(node)
    is_compound = node.op in ("+", "*", *_OPERATORS) or (node.op == "number" and not text.isdigit())
    return f"({text})" if is_compound else text
