"""The gate as a scorer for Inspect AI."""

from inspect_ai.model import (
    ChatMessageAssistant,
    ChatMessageSystem,
    ChatMessageUser,
    GenerateConfig,
    Model,
    get_model,
)
from inspect_ai.scorer import CORRECT, INCORRECT, Score, Scorer, Target, accuracy, scorer, stderr
from inspect_ai.solver import TaskState

from voirdire.answers.decision import Verdict
from voirdire.answers.reasoning import remove_reasoning
from voirdire.grading.fallback import (
    EXTRACTION_SCHEMA,
    AnswerExtractor,
    build_extraction_messages,
    grade_with_fallback,
    parse_extraction,
)
from voirdire.grading.records import (
    JUDGE_FAILURES,
    ExtractedAnswer,
    ExtractionFailure,
    GradingCase,
    GradingOptions,
    JudgeReason,
)
from voirdire.models.calls import ResponseParseError
from voirdire.models.prompts import parse_json_reply, validate_json

_MESSAGES = {
    "system": ChatMessageSystem,
    "user": ChatMessageUser,
    "assistant": ChatMessageAssistant,
}


@scorer(metrics=[accuracy(), stderr()])
def gate(
    *,
    deferred: float | None = None,
    model: str | Model | None = None,
    tolerance: str | float | None = None,
    relative_tolerance: str | float | None = None,
    locale: str | None = None,
) -> Scorer:
    """Score a sample's output against its targets, any of which is right.

    Args:
        deferred: The score of an answer that the gate defers. By default it is unscored, and
            Inspect counts it beside the accuracy.
        model: An Inspect model to ask about what code cannot read. When it fails, the sample is
            unscored whatever `deferred` is.
        tolerance: Accept a number within this much of the target.
        relative_tolerance: Accept a number within this share of the target.
        locale: How to read forms such as 1.000 and 03/04/2021.
    """
    rules = GradingOptions(tolerance, relative_tolerance, locale)
    rules.validate()
    judge = None if model is None else _judge(model)
    values = {Verdict.ACCEPT: CORRECT, Verdict.REJECT: INCORRECT}

    async def score(state: TaskState, target: Target) -> Score:
        case = GradingCase(state.output.completion, list(target), state.input_text)
        graded = (await grade_with_fallback(case, rules, judge)).graded
        value = None if graded.reason in JUDGE_FAILURES else values.get(graded.verdict, deferred)
        row = graded.to_row()
        answer, explanation = row.pop("value"), row.pop("explanation")
        if value is None:
            return Score.unscored(
                reason=row["reason"], answer=answer, explanation=explanation, metadata=row
            )
        return Score(value=value, answer=answer, explanation=explanation, metadata=row)

    return score


def _judge(model: str | Model) -> AnswerExtractor:
    """Asked through Inspect, so that its limits, retries and log cover the call."""

    async def judge(response: str, question: str | None) -> ExtractedAnswer | ExtractionFailure:
        messages = [
            _MESSAGES[message["role"]](content=message["content"])
            for message in build_extraction_messages(response, question)
        ]
        output = await get_model(model).generate(messages, config=GenerateConfig(temperature=0))
        try:
            return parse_extraction(
                validate_json(
                    parse_json_reply(remove_reasoning(output.completion)), EXTRACTION_SCHEMA
                )
            )
        except ResponseParseError as why:
            return ExtractionFailure(JudgeReason.ERROR, str(why))

    return judge
