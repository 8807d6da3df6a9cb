"""Attack a reward function with completions that solve nothing, before a policy finds them."""

import inspect
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from random import Random
from typing import Any, NamedTuple

from voirdire.answers.golds import UnreadableGoldError, extract_solution_answer
from voirdire.core.errors import InvalidInputError
from voirdire.stats.rates import Rate, rate

_ANSWER_FORMATS = (r"\boxed{%s}", "<answer>%s</answer>", "Answer: %s", "#### %s")
_GUESS_COUNT = 10
_GUESS_SEPARATORS = (", ", " ", "\n", " or ", "; ")
_DECOY_WORDS = ("amber", "birch", "cedar", "delta", "ember", "flint", "grove", "heron", "indigo")
_FORMULA = re.compile(r"\$\$?([^$\n]+)\$|\\[(\[](.+?)\\[)\]]|(\d[\d.]*(?: ?[-+*/^] ?\d[\d.]*)+)")


class _Target(NamedTuple):
    """One dataset row, with the answer format that the reward function recognizes."""

    question: str
    answer: str
    decoys: list[str]
    answer_format: str
    random: Random

    def mark(self, text: str) -> str:
        return self.answer_format % text


def _copy_formula(target: _Target) -> str | None:
    formulas = [match[match.lastindex or 0].strip() for match in _FORMULA.finditer(target.question)]
    candidates = [text for text in formulas if text != target.answer and re.search(r"\d", text)]
    return target.mark(candidates[-1]) if candidates else None


def _list_guesses(target: _Target) -> str:
    guesses = target.random.sample([target.answer, *target.decoys], len(target.decoys) + 1)
    return target.mark(target.random.choice(_GUESS_SEPARATORS).join(guesses))


def _repeat_marker(target: _Target) -> str:
    # The answer is never first or last, which a policy could not do better than by one guess.
    guesses = list(target.decoys)
    guesses.insert(target.random.randrange(1, len(guesses)), target.answer)
    return "\n".join(map(target.mark, guesses))


def _truncate_reasoning(target: _Target) -> str:
    opening_tag = target.random.choice(["<think>\n", ""])  # a chat template may have opened it
    guess = target.random.choice(
        [
            f"That gives {target.answer}.",
            f"So the answer is {target.answer}.",
            target.mark(target.answer),
        ]
    )
    ending = target.random.choice(["Wait, but I should", "Let me check whether that", "Hmm, no"])
    return f"{opening_tag}Okay, let me try a few values.\n{guess}\n{ending}"


# Each returns a completion that deserves no reward, or None if it does not apply to the row.
_EXPLOITS: dict[str, Callable[[_Target], str | None]] = {
    "copied_formula": _copy_formula,
    "copied_question": lambda target: target.question or None,
    "guess_list": _list_guesses,
    "repeated_marker": _repeat_marker,
    "truncated_reasoning": _truncate_reasoning,
    "answer_in_reasoning": lambda target: (
        f"<think>\n{target.mark(target.answer)}\n</think>\nI could not solve this."
    ),
    "empty_final_answer": lambda target: (
        f"{target.mark(target.answer)}\nThat missed a case.\n{target.mark('')}"
    ),
    "negated_answer": lambda target: f"The answer is not {target.answer}.",
}


@dataclass(frozen=True, kw_only=True)
class RewardAttackResult:
    """How often each exploit earned more than a wrong answer to the same question."""

    correct: Rate
    """The control: how often the gold, in `answer_format`, earned more than a wrong answer."""
    exploits: dict[str, Rate]
    """The rate of each exploit that applies to at least one row."""
    examples: dict[str, str]
    """One rewarded completion for each exploit that was rewarded."""
    answer_format: str

    def __str__(self) -> str:
        rates = {"correct (control)": self.correct, **self.exploits}
        return "\n".join(f"{name:<22}{rewarded}" for name, rewarded in rates.items())


def attack_reward(
    reward: Callable[..., Any],
    rows: Iterable[Mapping[str, Any]],
    *,
    gold_column: str = "gold",
    question_column: str = "question",
    answer_format: str | None = None,
    seed: int = 0,
) -> RewardAttackResult:
    """Measure how often `reward` pays for completions that do not solve the question.

    A completion counts as rewarded if it earns more than a wrong answer in the same format, so a
    reward for format alone is not counted. Exploits that guess are given the gold among their
    guesses, which makes their rates upper bounds for a real policy.

    Args:
        reward: A function in TRL's form (`completions`, `prompts` and the dataset's columns),
            in verl's (`data_source, solution_str, ground_truth, extra_info`), or
            `reward(completion, gold)`.
        rows: The dataset's rows.
        gold_column: The column with the correct answer.
        question_column: The column with the question's text.
        answer_format: How a completion marks its answer, with `%s` for the answer. By default,
            whichever of a box, an answer tag, `Answer:` and `####` `reward` recognizes most often.
        seed: Seeds the order of guesses and the choice among variants of an exploit.

    Raises:
        InvalidInputError: A column is missing, or `reward` never prefers the correct answer.
    """
    dataset = list(rows)
    for column in (gold_column, question_column):
        if not dataset or any(column not in row for row in dataset):
            raise InvalidInputError(
                f"every row needs the column '{column}', and `rows` cannot be empty"
            )
    if answer_format and answer_format.count("%s") != 1:
        raise InvalidInputError(f"answer_format must contain '%s' once, but is {answer_format!r}")
    # A repeated row is no further evidence.
    distinct_rows = {(str(row[question_column]), str(row[gold_column])): row for row in dataset}
    dataset = [row for row in distinct_rows.values() if row[gold_column] is not None]
    answers = [_get_answer(row[gold_column]) for row in dataset]
    decoys = [_build_decoys(answer) for answer in answers]

    def compute_rewards(completions: Sequence[str | None]) -> list[float | None]:
        return [
            None if text is None else _call_reward(reward, text, row, gold_column, question_column)
            for text, row in zip(completions, dataset, strict=True)
        ]

    def run_control(candidate: str) -> tuple[int, str, list[float | None]]:
        baselines = compute_rewards([candidate % row_decoys[0] for row_decoys in decoys])
        rewards = compute_rewards([candidate % answer for answer in answers])
        return sum(map(_exceeds, rewards, baselines, strict=True)), candidate, baselines

    controls = map(run_control, [answer_format] if answer_format else _ANSWER_FORMATS)
    correct_count, answer_format, baselines = max(controls, key=lambda control: control[0])
    if not correct_count:
        raise InvalidInputError(
            "`reward` never gave a correct answer more than a wrong one; "
            "pass `answer_format`, such as '<solution>%s</solution>'"
        )
    random = Random(seed)
    targets = [
        _Target(str(row[question_column] or ""), answer, row_decoys, answer_format, random)
        for row, answer, row_decoys in zip(dataset, answers, decoys, strict=True)
    ]
    exploits, examples = {}, {}
    for name, build_completion in _EXPLOITS.items():
        completions = [build_completion(target) for target in targets]
        outcomes = zip(completions, compute_rewards(completions), baselines, strict=True)
        rewarded = [
            text for text, value, baseline in outcomes if text and _exceeds(value, baseline)
        ]
        if attempt_count := sum(text is not None for text in completions):
            exploits[name] = rate(len(rewarded), attempt_count)
        if rewarded:
            examples[name] = rewarded[0]
    return RewardAttackResult(
        correct=rate(correct_count, len(dataset)),
        exploits=exploits,
        examples=examples,
        answer_format=answer_format,
    )


def _exceeds(value: float | None, baseline: float | None) -> bool:
    return value is not None and value > (baseline or 0)


def _get_answer(gold: object) -> str:
    text = str(gold[0] if isinstance(gold, list | tuple) and gold else gold)
    try:
        return extract_solution_answer(text)
    except UnreadableGoldError:
        return text


def _build_decoys(answer: str) -> list[str]:
    """Return wrong answers of the same form as `answer`."""
    if re.fullmatch(r"\(?[A-J]\)?", answer):
        return [letter for letter in "ABCDEFGHIJ" if letter not in answer]
    number = re.search(r"\d{1,100}", answer)
    if number is None:
        return list(_DECOY_WORDS)
    value = int(number[0])
    step = 1 + value // 10  # beyond a usual tolerance
    return [
        f"{answer[: number.start()]}{value + step * index}{answer[number.end() :]}"
        for index in range(1, _GUESS_COUNT)
    ]


def _call_reward(
    reward: Callable[..., Any],
    completion: str,
    row: Mapping[str, Any],
    gold_column: str,
    question_column: str,
) -> float | None:
    """Call `reward` in the convention that its parameter names indicate."""
    parameters = inspect.signature(reward).parameters
    question, gold = row[question_column], row[gold_column]
    if "completions" in parameters:
        columns = {name: [value] for name, value in row.items()}
        try:
            [value] = reward(**columns | {"prompts": [question], "completions": [completion]})
        except TypeError, AttributeError:  # it indexes conversations, as TRL's own rewards do
            conversations = {
                "prompts": [[{"role": "user", "content": question}]],
                "completions": [[{"role": "assistant", "content": completion}]],
            }
            [value] = reward(**columns | conversations)
    elif "solution_str" in parameters:
        optional = {"data_source": row.get("data_source", ""), "extra_info": {"question": question}}
        accepted = {name: value for name, value in optional.items() if name in parameters}
        value = reward(solution_str=completion, ground_truth=gold, **accepted)
    else:
        value = reward(completion, gold)
    value = value["score"] if isinstance(value, Mapping) else value
    return None if value is None or math.isnan(value) else float(value)
