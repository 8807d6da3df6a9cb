"""Units: a table of everyday units, and a case-sensitive lexer for scientific ones.

Scientific units are converted by pint. It takes most of a second to load, so it is imported only
when two different units must be compared.
"""

import re
from fractions import Fraction
from functools import cache, lru_cache
from typing import Any, NamedTuple

from voirdire.answers.patterns import compile_lazily

# Scientific units

_PREFIXED_SYMBOLS = "mol|ohm|cal|bar|rad|eV|Hz|Pa|Wb|Wh|Ah|Da|pc|Bq|Gy|Sv|yr|[mgsAKNJWCVFΩSTHLlM]"
_PLAIN_SYMBOLS = """mmHg|[tT]orr|atm|psi|amu|rpm|ppm|ppb|erg|dyn|min|sec|day|lbf|lbm|Btu|BTU
    |dB|ly|hp|hr|ft|lb|mi|Ci|Nm|AU|[ÅGhu]"""
# Where pint has another spelling, or gives the symbol another meaning.
_PINT_NAMES = {
    "Torr": "torr",
    "lbm": "lb",
    "AU": "astronomical_unit",
    "Nm": "(N*m)",
    "°C": "degC",
    "°F": "degF",
    "°K": "K",
    "electronvolt": "electron_volt",
    "lightyear": "light_year",
}
_PINT_NAME = compile_lazily("|".join(_PINT_NAMES))
_NAMES = r"""electron[\ -]?volt|ampere|amp|volt|joule|watt|newton|pascal|kelvin|coulomb|farad|ohm
    |tesla|henry|weber|hertz|molar|mole|calorie|radian|parsec|dalton|meter|metre|gram|second|liter
    |litre|atmosphere|angstrom|light[\ -]?year|gauss|hour|minute"""
_NAME_PREFIXES = "femto|pico|nano|micro|milli|centi|deci|kilo|mega|giga|tera"
_UNIT = rf"""(?:
    (?P<name> (?i: (?:{_NAME_PREFIXES})? (?:{_NAMES}) ) ) s?
  | (?P<degree> (?: (?:\{{\ *\}})? \^\ *\{{?\ *\\circ\ *\}}? | ° | \\degree ) \ * [CFK] )
  | (?P<plain> {_PLAIN_SYMBOLS} | \\AA )
  | (?P<symbol> (?: \\mu\ * | [fpnµμumcdkMGT] | h(?=Pa) )?
                (?: {_PREFIXED_SYMBOLS} | \ *\\Omega ) | (?<=/)(?:c|in) )
) (?: (?<=[ms]) (?P<digit>[23]) )? (?![^\W_⁰¹²³⁴-⁹] | [_'])"""
_FACTOR = compile_lazily(
    rf"""\ * {_UNIT}
    (?: \ * (?:\^|\*\*) \ * [{{(]? \ * (?P<power>-?[1-9]) (?!\d) (?(power)(?:\ *[}})])?)
      | (?P<superscript>⁻?[¹²³⁴]) )?"""
)
_SEPARATOR = compile_lazily(
    r"\ * (?: (?P<division> / | per\b ) \ * \(? | [·⋅*] | \\cdot | [.-](?=\w) | )"
)
_RECIPROCAL = compile_lazily(r"\ + 1?/")  # as in "0.5 1/s"
_FROM_SUPERSCRIPT = str.maketrans("⁻¹²³⁴", "-1234")
_MAX_FACTORS = 8


def scan_physical_unit(text: str, start: int, end: int) -> tuple[str, int] | None:
    """Return the compound unit at `start` as an expression for pint, and the offset after it.

    Every factor after a slash is in the denominator, as in `J/mol K`.
    """
    factors: list[str] = []
    reciprocal = _RECIPROCAL.match(text, start, end)
    index, unit_end, sign = (reciprocal.end(), start, -1) if reciprocal else (start, start, 1)
    while len(factors) < _MAX_FACTORS and (factor := _FACTOR.match(text, index, end)):
        exponent = factor["power"] or factor["superscript"] or factor["digit"] or "1"
        power = sign * int(exponent.translate(_FROM_SUPERSCRIPT))
        operator = "" if not factors else "*" if power > 0 and sign > 0 else "/"
        power = -power if operator == "/" else power
        factors.append(operator + _get_symbol(factor) + ("" if power == 1 else f"^{power}"))
        index = unit_end = factor.end()
        if separator := _SEPARATOR.match(text, index, end):
            index, sign = separator.end(), -1 if separator["division"] else sign
    if not factors:
        return None
    if "(" in text[start:unit_end] and text[unit_end:end].lstrip(" ").startswith(")"):
        unit_end = text.index(")", unit_end) + 1
    return "".join(factors), unit_end


def _get_symbol(factor: re.Match[str]) -> str:
    if name := factor["name"]:
        return re.sub("[ -]", "", name.lower())
    if degree := factor["degree"]:
        return f"°{degree[-1]}"
    if plain := factor["plain"]:
        return plain.replace(r"\AA", "Å")
    symbol = factor["symbol"].replace(" ", "").replace(r"\Omega", "Ω")
    return re.sub(r"^(?:\\mu|[μu])", "µ", symbol)


@cache
def _load_registry() -> Any:
    import pint

    return pint.UnitRegistry(non_int_type=Fraction)


@lru_cache(maxsize=1024)
def get_conversion(source: str, target: str) -> tuple[Fraction, Fraction] | None:
    """Return the exact scale and offset from `source` to `target`, or None if there is none."""
    registry = _load_registry()
    try:
        names = (_PINT_NAME.sub(lambda name: _PINT_NAMES[name[0]], u) for u in (source, target))
        units = [registry.parse_units(name) for name in names]
        # pint treats angles as dimensionless, so it would equate Hz with rad/s.
        roots = (registry.Quantity(1, registry.get_root_units(unit)[1]) for unit in units)
        angles = {dict(root.unit_items()).get("radian") for root in roots}
        zero, one, two = (registry.convert(Fraction(amount), *units) for amount in range(3))
    except TypeError, ValueError, AttributeError, ArithmeticError:  # the bases of pint's errors
        return None
    is_linear = two - one == one - zero  # unlike decibels
    return (Fraction(one - zero), Fraction(zero)) if is_linear and len(angles) == 1 else None


# Everyday units. One with no exact size, such as a month in days, has its own dimension.


class Unit(NamedTuple):
    symbol: str
    dimension: str
    size: Fraction
    is_scientific: bool = False  # `symbol` is an expression for pint, and its own dimension


# dimension: {names, the symbol first: size}. English plurals in -s are implied.
_TABLE: dict[str, dict[str, int | str]] = {
    "share": {"%, percent, per cent, pct, процент, процента, процентов": "0.01", "‰": "0.001"},
    "dollars": {"usd, $, dollar, buck, доллар, доллара, долларов": 1, "cents, cent, ¢": "0.01"},
    "euros": {"eur, €, euro, евро": 1},
    "sterling": {"gbp, £": 1, "pence": "0.01"},
    "yen": {"jpy, ¥, yen": 1},
    "rupees": {"inr, ₹, rupee": 1},
    "roubles": {"rub, ₽, ruble, rouble, руб, рубль, рубля, рублей": 1, "коп, копеек": "0.01"},
    "length": {
        "nm, nanometer, nanometre": "1e-9",
        "mm, millimeter, millimetre, мм": "0.001",
        "cm, centimeter, centimetre, см, сантиметр, сантиметра, сантиметров": "0.01",
        "m, meter, metre, м, метр, метра, метров": 1,
        "km, kilometer, kilometre, км, километр, километра, километров": 1000,
        "inches, inch": "0.0254",
        "ft, foot, feet": "0.3048",
        "yd, yard": "0.9144",
        "mi, mile": "1609.344",
    },
    "area": {"ha, hectare, га": 10_000, "acres, acre": "4046.8564224"},
    "volume": {
        "ml, milliliter, millilitre, мл": "1e-6",
        "l, liter, litre, л, литр, литра, литров": "0.001",
    },
    # US and imperial measures differ in litres, but not in each other.
    "liquid measure": {"gal, gallon": 8, "qt, quart": 2, "pints, pint": 1},
    "mass": {
        "mg, milligram, мг": "0.001",
        "g, gram, gramme, г, грамм, грамма, граммов": 1,
        "kg, kilogram, kilo, кг, килограмм, килограмма, килограммов": 1000,
        "tonnes, tonne, тонна, тонны, тонн": 10**6,
        "oz, ounce": "28.349523125",
        "lb, pound": "453.59237",
    },
    "time": {
        "ms, millisecond": "0.001",
        "seconds, s, sec, second, сек, секунда, секунды, секунд": 1,
        "minutes, min, minute, мин, минута, минуты, минут": 60,
        "hours, h, hr, hour, ч, час, часа, часов": 3600,
        "days, day, день, дня, дней": 86_400,
        "weeks, week, неделя, недели, недель": 604_800,
    },
    "calendar": {"months, month, месяц, месяца, месяцев": 1, "years, yr, year, год, года, лет": 12},
    "speed": {
        "m/s, meters per second, metres per second, м/с": 1,
        "km/h, kph, km/hr, km per hour, kilometers per hour, kilometres per hour, км/ч": "5/18",
        "mph, miles per hour, miles an hour, miles/hour": "0.44704",
    },
    "acceleration": {"m/s^2, m/s², m/s^{2}, м/с²": 1},
    "degrees": {"°, degree, deg, градус, градуса, градусов": 1},
    "celsius": {"°c, ℃, degrees celsius, celsius": 1},
    "fahrenheit": {"°f, ℉, degrees fahrenheit, fahrenheit": 1},
    "energy": {"joules, joule": 1, "kj, kilojoule": 1000, "kwh": 3_600_000},
    "voltage": {"volts, v, volt": 1},
    "power": {"watts, watt": 1, "kw, kilowatt": 1000},
    "frequency": {"hz, hertz": 1, "khz": 1000, "mhz": 10**6, "ghz": 10**9},
}
_POWERS_OF_LENGTH = {
    ("area", 2): ("{}^2", "{}²", "{}^{{2}}", "square {}", "sq {}", "sq. {}"),
    ("volume", 3): ("{}^3", "{}³", "{}^{{3}}", "cubic {}"),
}


def _build_unit_table() -> dict[str, Unit]:
    units: dict[str, Unit] = {}
    for dimension, rows in _TABLE.items():
        for row, size in rows.items():
            names = row.split(", ")
            names += [f"{name}s" for name in names if len(name) > 1 and name.isalpha()]
            units |= dict.fromkeys(names, Unit(names[0], dimension, Fraction(size)))
    lengths = {name: unit for name, unit in units.items() if unit.dimension == "length"}
    sizes = {unit.symbol: unit for unit in lengths.values()}.values()
    for (dimension, power), forms in _POWERS_OF_LENGTH.items():
        raised = {u.symbol: Unit(f"{u.symbol}^{power}", dimension, u.size**power) for u in sizes}
        units |= {f.format(name): raised[u.symbol] for name, u in lengths.items() for f in forms}
    return units


_TO_SPACES = str.maketrans("./^", "   ")
UNITS = _build_unit_table()
UNIT_OPENERS = {name.translate(_TO_SPACES).partition(" ")[0] for name in UNITS}
PERCENT, DOLLAR, DEGREE = UNITS["%"], UNITS["$"], UNITS["°"]
CURRENCY_SIGNS = "$€£¥₹₽"
# Chinese and Japanese names, by their key in `UNITS`. No word boundary follows them.
_CJK_NAMES = {
    "mm": "毫米 ミリメートル",
    "cm": "厘米 センチメートル",
    "m": "米 メートル",
    "km": "千米 公里 キロメートル",
    "cm^2": "平方厘米",
    "m^2": "平方米",
    "cm^3": "立方厘米",
    "m^3": "立方米",
    "ml": "毫升 ミリリットル",
    "l": "升 リットル",
    "mg": "毫克 ミリグラム",
    "g": "克 グラム",
    "kg": "千克 公斤 キログラム",
    "s": "秒",
    "min": "分钟 分鐘 分間",
    "h": "小时 小時 時間",
    "m/s": "米/秒 米每秒",
    "km/h": "千米/小时 千米每小时 公里/小时 公里每小时",
}
_CJK_UNITS = {name: UNITS[key] for key, names in _CJK_NAMES.items() for name in names.split()}
_CJK_UNIT = compile_lazily(
    rf"\ ? (?> ({'|'.join(sorted(_CJK_UNITS, key=len, reverse=True))}) ) (?![/每毎²³^·])"
)


def read_cjk_unit(text: str, start: int, end: int) -> tuple[Unit, int] | None:
    """Return the Chinese or Japanese unit at `start`, and the offset after it."""
    name = None if text.isascii() else _CJK_UNIT.match(text, start, end)
    return (_CJK_UNITS[name[1]], name.end()) if name else None


@cache
def get_units_of_dimension(dimension: str) -> list[Unit]:
    return list({u.symbol: u for u in UNITS.values() if u.dimension == dimension}.values())


# The unit of size 1 in each dimension, as pint names it.
_PINT_BASE_UNITS = {
    "length": "m",
    "area": "m^2",
    "volume": "m^3",
    "mass": "g",
    "time": "s",
    "calendar": "month",
    "speed": "m/s",
    "acceleration": "m/s^2",
    "degrees": "degree",
    "celsius": "degC",
    "fahrenheit": "degF",
    "energy": "J",
    "voltage": "V",
    "power": "W",
    "frequency": "Hz",
}
_TEMPERATURES = {"celsius", "fahrenheit"}


def convert_amount(amount: Fraction, source: Unit, target: Unit) -> Fraction | None:
    """Return `amount` of `source` in `target`, or None if the units are not convertible."""
    if source.dimension == target.dimension:
        return amount * source.size / target.size
    are_temperatures = {source.dimension, target.dimension} == _TEMPERATURES
    if not (source.is_scientific or target.is_scientific or are_temperatures):
        return None
    source_name, target_name = (
        unit.symbol if unit.is_scientific else _PINT_BASE_UNITS.get(unit.dimension)
        for unit in (source, target)
    )
    conversion = source_name and target_name and get_conversion(source_name, target_name)
    if not conversion:
        return None
    scale, offset = conversion
    return (amount * source.size * scale + offset) / target.size


def is_physical(unit: Unit) -> bool:
    """Return True if `unit` measures a physical quantity other than time, unlike money or days."""
    is_in_pint = unit.dimension in _PINT_BASE_UNITS and unit.dimension not in ("time", "calendar")
    return unit.is_scientific or is_in_pint or unit.symbol in ("seconds", "ms")
