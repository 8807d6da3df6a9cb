"""The grader as a reward function for reinforcement learning, in the forms of TRL and verl.

The reward for a deferral has no default, because a policy learns from whatever is chosen.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from warnings import warn

from voirdire.answers.decision import Reason, Verdict
from voirdire.answers.reading import ToleranceValue
from voirdire.core.errors import InvalidInputError, suggest_name
from voirdire.grading.records import Graded, GradingOptions
from voirdire.grading.rules import grade

type Turn = str | Sequence[Mapping[str, Any]]
"""Plain text, or a conversation."""

_UNREADABLE_GOLD = (
    "a gold is a worked solution with no single marked answer, so no completion can be rewarded; "
    "give the final answer alone, or mark it with \\boxed{} or ####"
)


@dataclass(frozen=True, kw_only=True)
class TRLReward:
    """A reward function for TRL's GRPO and RLOO trainers.

    Attributes:
        deferred: The reward when the grader cannot decide. None leaves the completion unscored,
            as does a row whose gold is None, which is TRL's way to mix tasks.
        accepted: The reward for a correct answer.
        rejected: The reward for a wrong answer.
        gold_column: The dataset's column with the correct answer.
        question_column: The dataset's column with the question. By default, the prompt is used.
        tolerance: The largest accepted absolute error of a number.
        relative_tolerance: The largest accepted error as a fraction of the gold.
        locale: The convention for numbers and dates, such as "de".
        kind: What every gold is, such as "literal". By default it is inferred.
        require_marker: Defer a correct answer that is not marked as final.
        starts_in_reasoning: The chat template opens a reasoning block, so a completion without
            a closing tag is unfinished.
    """

    deferred: float | None
    accepted: float = 1.0
    rejected: float = 0.0
    gold_column: str = "gold"
    question_column: str | None = None
    tolerance: ToleranceValue | None = None
    relative_tolerance: ToleranceValue | None = None
    locale: str | None = None
    kind: str | None = None
    require_marker: bool = True
    starts_in_reasoning: bool = False

    __name__ = "voirdire"  # TRL logs a reward under this name

    def __post_init__(self) -> None:
        GradingOptions(
            self.tolerance, self.relative_tolerance, self.locale, kind=self.kind
        ).validate()

    def __call__(
        self,
        *,
        completions: Sequence[Turn],
        prompts: Sequence[Turn] | None = None,
        log_metric: Callable[[str, float], None] | None = None,
        **columns: Any,
    ) -> list[float | None]:
        """Return the reward of each completion; `columns` are the dataset's, one item a row."""
        prompts = prompts or [""] * len(completions)
        questions = _get_column(columns, self.question_column) if self.question_column else prompts
        golds = _get_column(columns, self.gold_column)
        verdicts = [
            None
            if gold is None
            else self.grade_completion(completion, gold, question, prompt).verdict
            for completion, gold, question, prompt in zip(
                completions, golds, questions, prompts, strict=True
            )
        ]
        if log_metric and verdicts:
            deferral_rate = verdicts.count(Verdict.NEEDS_MANUAL_REVIEW) / len(verdicts)
            log_metric("voirdire/deferred", deferral_rate)
        return [None if verdict is None else self.get_reward(verdict) for verdict in verdicts]

    def grade_completion(
        self, completion: Turn, gold: Any, question: Turn | None, prompt: Turn = ""
    ) -> Graded:
        """Grade the assistant's last message; `prompt` shows whether it starts as reasoning."""
        response = _get_last_message(completion, "assistant")
        prefill = _get_last_message(prompt, "assistant")
        if self.starts_in_reasoning or prefill.rstrip().endswith("<think>"):
            response = f"<think>\n{response}"
        graded = grade(
            response,
            gold,
            _get_last_message(question or "", "user"),
            tolerance=self.tolerance,
            relative_tolerance=self.relative_tolerance,
            locale=self.locale,
            kind=self.kind,
            require_marker=self.require_marker,
        )
        if graded.reason is Reason.UNREADABLE_GOLD:
            warn(_UNREADABLE_GOLD, stacklevel=1)
        return graded

    def get_reward(self, verdict: Verdict) -> float | None:
        """Return the configured reward for `verdict`."""
        rewards = {Verdict.ACCEPT: self.accepted, Verdict.REJECT: self.rejected}
        reward = rewards.get(verdict, self.deferred)
        return None if reward is None else float(reward)


def compute_score(
    data_source: str,
    solution_str: str,
    ground_truth: Any,
    extra_info: Mapping[str, Any] | None = None,
    *,
    deferred: float,
    reward_router_address: object = None,  # verl adds these two when it also runs a reward model
    reward_model_tokenizer: object = None,
    **options: Any,
) -> dict[str, float | None]:
    """A reward function for verl, which trains on `score` and logs the other keys.

    Args:
        data_source: The dataset's name; unused.
        solution_str: The completion.
        ground_truth: The gold.
        extra_info: May contain the `question`.
        deferred: The reward when the grader cannot decide.
        reward_router_address: Unused.
        reward_model_tokenizer: Unused.
        **options: The other attributes of `TRLReward`, from verl's `reward_kwargs`.
    """
    if deferred is None:
        raise InvalidInputError(
            "verl needs a number for every rollout, so `deferred` cannot be None"
        )
    reward = TRLReward(deferred=deferred, **options)
    question = (extra_info or {}).get("question")
    verdict = reward.grade_completion(solution_str, ground_truth, question).verdict
    return {
        "score": reward.get_reward(verdict),
        "acc": float(verdict is Verdict.ACCEPT),
        "deferred": float(verdict is Verdict.NEEDS_MANUAL_REVIEW),
    }


def _get_column(columns: Mapping[str, Any], name: str) -> Sequence[Any]:
    if name not in columns:
        raise InvalidInputError(
            f"the dataset has no column '{name}'. {suggest_name(name, columns)}"
        )
    column: Sequence[Any] = columns[name]
    return column


def _get_last_message(turn: Turn, role: str) -> str:
    """Return the last message of `role`, so that a tool's output is never graded as the answer."""
    if isinstance(turn, str):
        return turn
    content = next((m.get("content") for m in reversed(turn) if m.get("role", role) == role), "")
    if isinstance(content, list):
        return "\n".join(part["text"] for part in content if part.get("type") == "text")
    return content or ""
