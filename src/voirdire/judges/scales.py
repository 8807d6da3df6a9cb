"""Rating scales, and inferring them from recorded cells. In an array, NaN is no rating."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from math import ceil, floor, inf
from typing import Any, Literal, Self

import numpy as np

from voirdire.core.errors import InvalidInputError
from voirdire.data.table import encode_values
from voirdire.judges.verdicts import normalize_token, parse_number, parse_verdict_token
from voirdire.stats.agreement import Codes, Floats

_MAX_CLASS_COUNT = 11  # 0 to 10
_CHOICE_PREFIXES = ("", "model_", "output_", "response_", "answer_", "assistant_", "option_")
_CHOICE_RATINGS = (
    {prefix + name: 1.0 for prefix in _CHOICE_PREFIXES for name in "a1"}
    | {prefix + name: 0.0 for prefix in _CHOICE_PREFIXES for name in "b2"}
    | {"first": 1.0, "left": 1.0, "a>b": 1.0, "second": 0.0, "right": 0.0, "b>a": 0.0}
    | dict.fromkeys(["tie", "draw", "equal", "both", "neither", "a=b", "tie_(bothbad)"], 0.5)
)


@dataclass(frozen=True, kw_only=True)
class _BaseScale:
    low: float = 0.0
    high: float = 1.0
    pass_from: float = 0.5
    """The lowest rating that passes."""

    @property
    def classes(self) -> dict[str, float]:
        """The name of each class of the confusion matrix, with a rating that falls in it."""
        return {"pass": self.high, "fail": self.low}

    def classify_ratings(self, ratings: Floats) -> Floats:
        """Return the value in `classes` for each rating."""
        return self.low + self.compute_passes(ratings) * (self.high - self.low)

    def compute_passes(self, ratings: Floats) -> Floats:
        """Return 1 for each rating that passes, 0 for each that fails, and NaN for NaN."""
        return np.where(np.isnan(ratings), np.nan, ratings >= self.pass_from)

    def normalize_ratings(self, ratings: Floats) -> Floats:
        """Return `ratings` mapped linearly to the range from 0 to 1."""
        return (ratings - self.low) / (self.high - self.low)

    def get_class_name(self, rating: float) -> str:
        """Return the key in `classes` of the class that `rating` falls in."""
        [value] = self.classify_ratings(np.array([rating]))
        return next(name for name, other in self.classes.items() if other == value)

    def encode_value(self, value: bool | float | str) -> float:
        """Return the rating for the `value` of a `Score`."""
        return float(value)

    def _check_range(self, number: float | None) -> float | None:
        return number if number is not None and self.low <= number <= self.high else None


@dataclass(frozen=True, kw_only=True)
class BinaryScale(_BaseScale):
    """Fail is 0 and pass is 1. A rating between them is the probability of a pass."""

    kind: Literal["verdict"] = "verdict"

    @property
    def description(self) -> str:
        return "a pass or a fail"

    def parse_token(self, token: str) -> float | None:
        """Return the rating for a normalized `token`, or None if it is not on the scale."""
        verdict = parse_verdict_token(token)
        return self._check_range(_parse_proportion(token)) if verdict is None else verdict

    def format_rating(self, rating: float) -> str | float:
        """Return `rating` as reports and sheets show it."""
        return "pass" if rating == 1 else "fail" if rating == 0 else rating


@dataclass(frozen=True, kw_only=True)
class NumericScale(_BaseScale):
    """Numbers from `low` to `high`, where higher is better."""

    kind: Literal["level"] = "level"

    @classmethod
    def from_range(cls, low: float, high: float) -> NumericScale:
        """Return the scale from `low` to `high` on which a level above the middle passes."""
        middle = (low + high) / 2
        return cls(low=low, high=high, pass_from=floor(middle) + 1 if high - low > 1 else middle)

    @property
    def description(self) -> str:
        if self.high == inf:
            return "a verdict or a number"
        return f"a level from {self.low:g} to {self.high:g}"

    @property
    def is_discrete(self) -> bool:
        """True if each integer level is a class. A finer scale has the classes pass and fail."""
        return 1 < self.high - self.low < _MAX_CLASS_COUNT

    @property
    def classes(self) -> dict[str, float]:
        if not self.is_discrete:
            return super().classes
        return {str(n): n for n in range(floor(self.low + 0.5), floor(self.high + 0.5) + 1)}

    def classify_ratings(self, ratings: Floats) -> Floats:
        return np.floor(ratings + 0.5) if self.is_discrete else super().classify_ratings(ratings)

    def parse_token(self, token: str) -> float | None:
        """Return the rating for `4`, or for `4/5` if `high` is 5; None if it is off the scale."""
        if self.high == 1 and token.endswith("%"):
            return self._check_range(_parse_proportion(token))
        number, denominator = parse_level(token)
        return self._check_range(number) if self.high in (denominator or self.high, inf) else None

    def format_rating(self, rating: float) -> str | float:
        """Return `rating` as reports and sheets show it."""
        return rating


@dataclass(frozen=True, kw_only=True)
class ChoiceScale(_BaseScale):
    """The better of two outputs: A is 1, a tie is 0.5, and B is 0. Only A counts as a pass."""

    kind: Literal["pick"] = "pick"
    pass_from: float = 1.0

    @property
    def description(self) -> str:
        return "a pick of A or B"

    @property
    def classes(self) -> dict[str, float]:
        return {"A": 1.0, "tie": 0.5, "B": 0.0}

    def classify_ratings(self, ratings: Floats) -> Floats:
        return ratings

    def encode_value(self, value: bool | float | str) -> float:
        return self.classes[str(value)]

    def parse_token(self, token: str) -> float | None:
        """Return the rating for a normalized `token`, or None if it is not on the scale."""
        return _CHOICE_RATINGS.get(token)

    def format_rating(self, rating: float) -> str | float:
        """Return `rating` as reports and sheets show it."""
        return self.get_class_name(rating)


type Scale = BinaryScale | NumericScale | ChoiceScale

BINARY_SCALE = BinaryScale()
CHOICE_SCALE = ChoiceScale()
UNKNOWN_SCALE = NumericScale(low=-inf, high=inf)
"""For a judge whose scale nobody has declared. It may give verdicts, or any numbers."""


def is_unknown_scale(scale: Scale) -> bool:
    return scale.high == inf


def parse_level(token: str) -> tuple[float | None, float | None]:
    """Return the number in a token such as `4`, `4_out_of_5` or `90%`, and its denominator."""
    fraction = token.replace(",", ".").replace("%", "/100")
    number, *denominators = map(parse_number, re.split(r"_?/_?|_out_of_", fraction))
    if not denominators:
        return number, None
    return (number, denominators[0]) if len(denominators) == 1 and denominators[0] else (None, None)


def _parse_proportion(token: str) -> float | None:
    """Return the number in a token such as `0.9` or `90%`, which are equal."""
    if not token.endswith("%"):
        return parse_number(token)
    percentage = parse_level(token)[0]
    return None if percentage is None else percentage / 100


type TokenCounts = Counter[str]
type LevelCounts = Counter[float]

# Verdicts in a column of verdicts, but too ambiguous to be read as such in a model's reply.
_CELL_VERDICTS = {
    **dict.fromkeys(["1", "t", "y", "c", "right", "good", "ok"], 1.0),
    **dict.fromkeys(["0", "f", "n", "i", "wrong", "bad"], 0.0),
}
# Each pair counts only in a column that uses both: alone, `failed` marks a call that went wrong.
_OPPOSITES = """passed/failed approve/reject approved/rejected valid/invalid acceptable/unacceptable
    success/failure safe/unsafe positive/negative верно/неверно правильно/неправильно"""
_FAILED_CALL = "failed"
_MISSING_VALUE_CODE = 99
_MAX_FAILURE_CODE_COUNT = 2  # more distinct negative numbers than this are scores
_COMMON_MAXIMA = (1, 5, 10, 100)
_MIN_COUNT_AT_MAXIMUM = 5
_MIN_MISMATCH_SHARE = 0.1
_MISMATCH_SIGNIFICANCE = 0.01


@dataclass(frozen=True, slots=True, kw_only=True)
class ScaleOptions:
    """What the user has declared about the ratings. The rest is inferred."""

    scale: str | None = None
    """The judge's range, such as "1-5". The labels share it unless they are pass or fail."""
    label_scale: str | None = None
    pass_from: float | None = None
    pass_values: Sequence[str] = ()
    fail_values: Sequence[str] = ()


@dataclass(frozen=True, slots=True, eq=False)
class TokenColumn:
    """A column in which each distinct cell has been normalized once."""

    codes: Codes
    """Each row's index in `tokens`."""
    tokens: list[str]

    @classmethod
    def from_cells(cls, cells: Sequence[Any]) -> Self:
        codes, distinct = encode_values(cells)
        return cls(codes, list(map(normalize_token, distinct)))

    def count_tokens(self) -> TokenCounts:
        """Return the number of rows that have each non-empty token."""
        counts: TokenCounts = Counter()
        for token, count in zip(self.tokens, np.bincount(self.codes).tolist(), strict=True):
            counts[token] += count
        del counts[""]
        return counts


@dataclass(frozen=True, slots=True)
class RatingFormat:
    """The scales of a judge and of the labels, and the words that their cells use."""

    judge_scale: Scale
    label_scale: Scale
    custom_words: Mapping[str, float]
    """Further tokens for pass (1) and fail (0)."""

    def parse_column(self, column: TokenColumn, scale: Scale) -> Floats:
        """Return each row's rating on `scale`, and NaN for a cell that is not on it."""
        ratings = [parse_cell(token, scale, self.custom_words) for token in column.tokens]
        values: Floats = np.array(ratings, dtype=float)[column.codes]
        return values


def infer_rating_format(
    labels: TokenCounts, ratings: TokenCounts, options: ScaleOptions, *, is_pairwise: bool = False
) -> RatingFormat:
    """Infer the judge's scale and the labels' scale, which may differ.

    Args:
        labels: The tokens of every column of labels.
        ratings: The judge's tokens. Empty for a judge that has yet to run.
        options: The user's declarations, which take precedence.
        is_pairwise: True if the table holds pairs, so that ratings are choices.

    Raises:
        InvalidInputError: `options` is invalid, or omits scales that seem to differ.
    """
    words = _parse_custom_words(options)
    if is_pairwise:
        return RatingFormat(CHOICE_SCALE, CHOICE_SCALE, words)
    inferred: Scale = BINARY_SCALE
    if not words:
        words = find_opposites(labels, ratings)
        inferred = _infer_shared_scale(labels, ratings, words, options)
    declared_labels = parse_range(options.label_scale, "`label_scale`")
    label_scale = declared_labels or inferred
    judge_scale: Scale | None = parse_range(options.scale, "`scale`") or _find_fraction_scale(
        ratings
    )
    if judge_scale and _has_verdict_words(ratings, words) and label_scale.kind == "verdict":
        return RatingFormat(BINARY_SCALE, label_scale, words)  # `scale` is another judge's
    if judge_scale is None:
        is_verdicts = label_scale.kind == "level" and _has_verdict_words(ratings, words)
        judge_scale = BINARY_SCALE if is_verdicts else label_scale
        if not options.pass_values:
            check_judge_scale(labels, ratings, label_scale)
    elif not declared_labels:
        label_scale = _choose_label_scale(labels, ratings, inferred, judge_scale)
    if judge_scale.high == 1 and judge_scale.low == 0 and label_scale.high > 1:
        judge_scale = BINARY_SCALE  # verdicts or probabilities, which are not levels
    return RatingFormat(*_set_thresholds(judge_scale, label_scale, options.pass_from), words)


def declare_scale(
    text: str | None, pass_from: float | None, default: Scale = BINARY_SCALE
) -> Scale:
    """Return the scale that the options `scale` (`text`) and `pass_from` declare, or `default`."""
    return _replace_threshold(parse_range(text) or default, pass_from)


def check_judge_scale(labels: TokenCounts, ratings: TokenCounts, label_scale: Scale) -> None:
    """Raise `InvalidInputError` if the numeric `ratings` seem not to be on `label_scale`."""
    if label_scale.kind == "pick":
        return
    numbers = {token: parse_level(token)[0] or 0.0 for token in ratings}
    negatives = [token for token, number in numbers.items() if number < 0]
    if len(negatives) > _MAX_FAILURE_CODE_COUNT:
        limit = ceil(max(map(abs, numbers.values())))
        raise InvalidInputError(
            f"the judge's ratings run from {min(numbers.values()):g} to {max(numbers.values()):g}. "
            f"Give its range and its lowest passing score, as `scale` -{limit}..{limit} "
            f"`pass_from` {limit / 2:g}"
        )
    if not (judge_levels := _count_levels(ratings)):
        return
    judge_range = f"from {min(judge_levels):g} to {max(judge_levels):g}"
    likely_scale = _find_common_scale(judge_levels)
    hint = f"`scale` {likely_scale.low:g}-{likely_scale.high:g}"
    if label_scale.kind == "verdict":
        above_one = {level for level in judge_levels if level > 1}
        if (
            len(above_one & set(range(2, 11))) > 1
            or sum(judge_levels[level] for level in above_one)
            >= _MIN_MISMATCH_SHARE * ratings.total()
        ):
            raise InvalidInputError(
                f"the labels are pass or fail, but the judge gives levels {judge_range}. "
                f"Give its range and its lowest passing level, as {hint} "
                f"`pass_from` {likely_scale.pass_from:g}"
            )
    elif label_levels := _count_levels(labels):
        below_scale = 1 - _get_share_above(judge_levels, label_scale.low - 1)
        is_shifted = below_scale >= _MIN_MISMATCH_SHARE and _stops_short(
            judge_levels, max(judge_levels), label_levels
        )
        if (
            is_shifted
            or _stops_short(judge_levels, _round_up_maximum(max(judge_levels)), label_levels)
            or _stops_short(label_levels, _fit_scale(label_levels).high, judge_levels)
        ):
            raise InvalidInputError(
                f"the judge's ratings run {judge_range} and the labels from "
                f"{min(label_levels):g} to {max(label_levels):g}, so their scales may differ. "
                f"Give the judge's as {hint} and the labels' as "
                f"`label_scale` {label_scale.low:g}-{_fit_scale(label_levels).high:g}"
            )


def parse_cell(token: str, scale: Scale, words: Mapping[str, float] | None = None) -> float | None:
    """Return the rating for a cell's normalized `token`, given further verdict `words`."""
    if scale.kind != "verdict":
        return scale.parse_token(token)
    if words and token in words:
        return words[token]
    return None if token == _FAILED_CALL else _CELL_VERDICTS.get(token, scale.parse_token(token))


def _is_verdict(token: str, words: Collection[str] = ()) -> bool:
    is_word = token != _FAILED_CALL and parse_verdict_token(token) is not None
    return is_word or token in _CELL_VERDICTS or token in words


def _has_verdict_words(tokens: TokenCounts, words: Collection[str]) -> bool:
    """Return True if `tokens` has words such as `pass`, and no number."""
    return not _count_levels(tokens) and any(_is_verdict(token, words) for token in tokens)


def _parse_custom_words(options: ScaleOptions) -> dict[str, float]:
    passes, fails = ({*map(normalize_token, w)} for w in (options.pass_values, options.fail_values))
    if bool(passes) != bool(fails):
        raise InvalidInputError(
            "give both `pass_values` and `fail_values`, so that an error is neither"
        )
    if common := passes & fails:
        raise InvalidInputError(f"'{common.pop()}' is in both `pass_values` and `fail_values`")
    return dict.fromkeys(passes, 1.0) | dict.fromkeys(fails, 0.0)


def find_opposites(labels: TokenCounts, ratings: TokenCounts) -> dict[str, float]:
    """Return further words for pass and fail, where a column uses such a pair and no other."""
    words = {"1": 1.0, "-1": 0.0} if set(labels) == {"1", "-1"} else {}
    for passes, fails in (pair.split("/") for pair in _OPPOSITES.split()):
        for tokens in (labels, ratings):
            pair = {passes, fails}
            if pair <= tokens.keys() and set(filter(_is_verdict, tokens)) <= pair:
                words |= {passes: 1.0, fails: 0.0}
    return words


def parse_range(text: str | None, option: str = "`scale`") -> NumericScale | None:
    """Return the scale that `text`, such as "1-5", declares. An error names `option`."""
    if text is None:
        return None
    match = re.fullmatch(r"\s*(-?\d+(?:\.\d+)?)\s*(?:-|\.\.|:|to)\s*(-?\d+(?:\.\d+)?)\s*", text)
    if not match or float(match[1]) >= float(match[2]):
        raise InvalidInputError(
            f"{option} should give the lowest and highest level, as 1-5, not '{text}'"
        )
    return NumericScale.from_range(float(match[1]), float(match[2]))


def _infer_shared_scale(
    labels: TokenCounts, ratings: TokenCounts, words: Collection[str], options: ScaleOptions
) -> Scale:
    """Return the scale that most distinct labels are on; without labels, most distinct ratings."""
    tokens = labels or ratings
    if labels and labels.keys() <= {"1", "2"}:
        # These could be verdicts, choices or the low end of a range. The judge's levels tell.
        tokens = labels + Counter({str(level): ratings[str(level)] for level in range(2, 11)})
    numeric = _find_fraction_scale(tokens) or _find_common_scale(_count_levels(tokens))
    candidates: dict[Scale, int] = {
        BINARY_SCALE: sum(_is_verdict(token, words) for token in tokens),
        CHOICE_SCALE: sum(CHOICE_SCALE.parse_token(token) is not None for token in tokens),
        numeric: sum(numeric.parse_token(token) is not None for token in tokens),
    }
    scale = max(candidates, key=candidates.__getitem__)
    can_shorten = labels and options.pass_from is None and not _find_fraction_scale(tokens)
    if scale is numeric and can_shorten:
        return _shorten_scale(numeric, _count_levels(labels), _count_levels(ratings))
    return scale


def _choose_label_scale(
    labels: TokenCounts, ratings: TokenCounts, inferred: Scale, judge_scale: Scale
) -> Scale:
    """Return the labels' scale, given that only the judge's is declared."""
    levels = _count_levels(labels)
    is_on_judge_scale = all(judge_scale.parse_token(token) is not None for token in labels)
    ambiguity = InvalidInputError(
        f"the labels may be on another scale than the judge's {judge_scale.low:g} to "
        f"{judge_scale.high:g}. Give theirs with `label_scale`, as 1-5 or 0-1"
    )
    if not labels or (is_on_judge_scale and judge_scale.high <= 1):
        return judge_scale
    if inferred.kind == "verdict" or labels.keys() <= {"0", "1"}:
        # Labels of 0 and 1 are verdicts, unless the range is so short that they may be levels.
        if is_on_judge_scale and (judge_scale.high <= 3 or "0" not in labels):
            raise ambiguity
        return BINARY_SCALE
    if judge_scale.high <= 1 or _find_fraction_scale(labels):
        return inferred
    if levels and _stops_short(levels, _round_up_maximum(max(levels)), _count_levels(ratings)):
        raise ambiguity
    return judge_scale


def _set_thresholds(judge: Scale, label: Scale, pass_from: float | None) -> tuple[Scale, Scale]:
    """Apply `pass_from` to the judge's scale, and keep the two thresholds equivalent."""
    if judge == label:
        scale = _replace_threshold(judge, pass_from)
        return scale, scale
    if isinstance(label, BinaryScale):
        return _replace_threshold(judge, pass_from), label
    if isinstance(judge, BinaryScale):
        if pass_from is not None and pass_from <= 1:
            return _replace_threshold(judge, pass_from), label
        return judge, _replace_threshold(label, pass_from)
    if pass_from is None:
        return replace(judge, pass_from=_convert_threshold(label, judge)), label
    judge = _replace_threshold(judge, pass_from)
    return judge, replace(label, pass_from=_convert_threshold(judge, label))


def _replace_threshold(scale: Scale, pass_from: float | None) -> Scale:
    if pass_from is None:
        return scale
    if not scale.low < pass_from <= scale.high:
        raise InvalidInputError(
            f"`pass_from` must be above {scale.low:g} and at most {scale.high:g}"
        )
    return replace(scale, pass_from=pass_from)


def _convert_threshold(source: Scale, target: Scale) -> float:
    """Between discrete levels, the boundary lies half a level below the lowest passing one."""
    is_discrete = isinstance(source, NumericScale) and source.is_discrete
    share = (source.pass_from - 0.5 * is_discrete - source.low) / (source.high - source.low)
    return round(target.low + share * (target.high - target.low), 3)


def _count_levels(tokens: TokenCounts) -> LevelCounts:
    """Count the numbers in `tokens`, except failure codes such as -1, 503 or an isolated 99."""
    levels: LevelCounts = Counter()
    for token, count in tokens.items():
        level = parse_level(token)[0]
        if level is not None and 0 <= level <= _COMMON_MAXIMA[-1]:
            levels[level] += count
    if not any(10 < level != _MISSING_VALUE_CODE for level in levels):
        del levels[_MISSING_VALUE_CODE]
    return levels


def _find_fraction_scale(tokens: TokenCounts) -> NumericScale | None:
    """Return the scale that cells such as `4/5` or `90%` state, if they have one denominator."""
    fractions = [parse_level(token) for token in tokens if re.search("[/%]|_of_", token)]
    denominators = {denominator for _, denominator in fractions if denominator}
    if len(denominators) != 1 or (high := denominators.pop()) <= 1:
        return None
    return NumericScale.from_range(_find_minimum(_count_levels(tokens), high), high)


def _find_common_scale(levels: LevelCounts) -> NumericScale:
    """A sample may miss the ends of its scale, so return the common scale that holds it."""
    ordered = sorted(levels) or [0.0]
    if len(ordered) > 2 and ordered[-1] > 2 * max(5, _round_up_maximum(ordered[-2])):
        ordered.pop()  # an outlier, which is then reported as off the scale
    high = _round_up_maximum(ordered[-1])
    return NumericScale.from_range(_find_minimum(levels, high), high)


def _find_minimum(levels: LevelCounts, high: float) -> int:
    return 0 if min(levels, default=0) < 1 or high in (1, 100) else 1


def _round_up_maximum(level: float) -> int:
    return next(maximum for maximum in _COMMON_MAXIMA if level <= maximum)


def _fit_scale(levels: LevelCounts) -> NumericScale:
    return _shorten_scale(_find_common_scale(levels), levels, Counter())


def _shorten_scale(scale: NumericScale, labels: LevelCounts, ratings: LevelCounts) -> NumericScale:
    """End a scale such as 1 to 3 where its ratings do."""
    highest = max((level for level in labels + ratings if level <= scale.high), default=0)
    if not scale.is_discrete or highest % 1 or highest < scale.low + 2:
        return scale
    # With few labels at the highest level, the sample may only have missed a longer scale's end.
    is_frequent = labels[highest] >= max(_MIN_COUNT_AT_MAXIMUM, labels.total() / 10)
    if is_frequent or highest < scale.pass_from:
        return NumericScale.from_range(scale.low, highest)
    return scale


def _get_share_above(levels: LevelCounts, limit: float) -> float:
    return sum(count for level, count in levels.items() if level > limit) / (levels.total() or 1)


def _stops_short(levels: LevelCounts, maximum: float, other_levels: LevelCounts) -> bool:
    """Return True if `levels` end at `maximum`, and `other_levels` significantly exceed it."""
    share = _get_share_above(other_levels, maximum)
    share *= other_levels.total() / (other_levels.total() + 1)  # a few rows cannot show certainty
    return share >= _MIN_MISMATCH_SHARE and (1 - share) ** levels.total() < _MISMATCH_SIGNIFICANCE
