"""Other libraries' metrics as judges: DeepEval, Ragas, pydantic-evals, autoevals, Inspect, MLflow.

A metric runs as a user's function, so it shares the run's concurrency, timeout, log and resume.
Each library is imported only when one of its metrics is used.
"""

import copy
import inspect
import json
import math
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from enum import Enum
from functools import partial
from importlib import metadata
from pkgutil import resolve_name
from typing import Any, NamedTuple

from voirdire.core.errors import InvalidInputError
from voirdire.core.redaction import is_secret_name, register_named_secrets
from voirdire.judges.custom import FunctionScorer
from voirdire.judges.judge import ScorerContext
from voirdire.judges.scales import NumericScale, is_unknown_scale
from voirdire.judges.scorer import Scorer
from voirdire.judges.table import EVIDENCE_COLUMNS, format_value, split_passages
from voirdire.models.functions import UserFunction, run_in_thread

MAX_SETTINGS_DEPTH = 4

# Attributes that hold a metric's last result or its runtime state, and not its configuration.
_STATE_ATTRIBUTES = {
    *("score", "score_breakdown", "reason", "success", "error", "verbose_logs", "verdicts"),
    *("evaluation_cost", "input_tokens", "output_tokens", "profile", "_profile"),
}


class MetricError(Exception):
    """A metric reported a failure as a value, such as NaN or an `error` attribute."""


class Sample(NamedTuple):
    """One case, in the terms that the libraries share."""

    task: str
    draft: str
    context: list[str]
    reference: str | None
    messages: Sequence[Mapping[str, Any]]
    columns: Mapping[str, Any]
    """Further columns that have one of the library's own field names."""


class MetricOutput(NamedTuple):
    score: Any
    reason: Any = None
    passed: bool | None = None
    """The metric's own verdict, if it has one besides `score`."""


class MetricLibrary(NamedTuple):
    evaluate: Callable[[Any, Sample], Awaitable[MetricOutput]]
    list_columns: Callable[[Any], Sequence[str]] = lambda _: ()


def build_scorer(source: Any, context: ScorerContext) -> Scorer:
    """Return a scorer for a library's metric.

    Args:
        source: The metric, or the `UserFunction` that holds it if it was named as FILE.py:NAME.
        context: Supplies the declared scale and the table's columns.
    """
    loaded = source if isinstance(source, UserFunction) else UserFunction("", source)
    metric: Any = loaded.function
    package = _find_package(metric)
    library, name = _LIBRARIES[package], loaded.name or _get_metric_name(metric)
    if context.scale.kind == "pick":
        raise InvalidInputError("a library's metric scores one output, not a pair", file=name)
    needs_verdict = context.scale.kind == "verdict"
    scale, column_names = context.scale, library.list_columns(metric)
    if package == "deepeval" and is_unknown_scale(scale) and metric.threshold is not None:
        scale = NumericScale(low=0, high=1, pass_from=metric.threshold)
    user_code = type(metric), metric, needs_verdict

    async def evaluate(**values: Any) -> dict[str, Any]:
        sample = Sample(
            values.pop("task"),
            values.pop("draft"),
            list(split_passages(values.pop("context", None))),
            "; ".join(split_passages(values.pop("reference", None))) or None,
            values.pop("messages", None) or [],
            {column: value for column, value in values.items() if value is not None},
        )
        return _convert_output(await library.evaluate(metric, sample), needs_verdict)

    names = list(dict.fromkeys(["draft", "task", *EVIDENCE_COLUMNS, *column_names]))
    keyword = inspect.Parameter.KEYWORD_ONLY
    parameters = [inspect.Parameter(parameter, keyword, default=None) for parameter in names]
    vars(evaluate)["__signature__"] = inspect.Signature(parameters)
    settings = {
        package: _get_version(package),
        "the scale": needs_verdict,
        **_describe_settings(metric),
    }
    function = replace(
        loaded, name=name, function=evaluate, file=None, settings=settings, wrapped=user_code
    )
    return FunctionScorer(function=function, scale=scale, columns=context.select_columns(names, ()))


def _convert_output(output: MetricOutput, needs_verdict: bool) -> dict[str, Any]:
    score = output.score.value if isinstance(output.score, Enum) else output.score
    reason = str(output.reason or "")
    if score is None or (isinstance(score, float) and not math.isfinite(score)):
        raise MetricError(f"the metric gave {score}{f': {reason}' if reason else ''}")
    if needs_verdict and output.passed is not None:
        score = bool(output.passed)
    return {"score": score, "reason": reason}


def _find_package(metric: Any) -> str:
    packages = (base.__module__.partition(".")[0] for base in type(metric).__mro__)
    return next(filter(_LIBRARIES.__contains__, packages), "inspect_ai")


def _get_metric_name(metric: Any) -> str:
    name = getattr(getattr(metric, "__registry_info__", metric), "name", None)
    return name if isinstance(name, str) and name else type(metric).__name__


def _get_version(package: str) -> str:
    with suppress(metadata.PackageNotFoundError):
        return metadata.version(package)
    return metadata.version(f"{package}-skinny")  # MLflow's small distribution


def _describe_settings(value: Any, depth: int = MAX_SETTINGS_DEPTH) -> Any:
    """Return a metric's prompts, model and options as plain data, without credentials."""
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Enum):
        return value.name
    if isinstance(value, list | tuple | set | frozenset):
        items = [_describe_settings(item, depth) for item in value]
        return items if isinstance(value, Sequence) else sorted(items, key=repr)
    if not depth or inspect.isclass(value):
        return getattr(value, "__qualname__", type(value).__qualname__)
    if type(value).__module__.partition(".")[0] in ("openai", "anthropic", "httpx", "httpx2"):
        register_named_secrets({"api_key": getattr(value, "api_key", None)})
        return str(getattr(value, "base_url", ""))
    attributes = _list_attributes(value)
    register_named_secrets(attributes, max_depth=0)
    return {
        str(name): _describe_settings(item, depth - 1)
        for name, item in attributes.items()
        if not (is_secret_name(name) or (depth == MAX_SETTINGS_DEPTH and name in _STATE_ATTRIBUTES))
    }


def _list_attributes(value: Any) -> dict[str, Any]:
    if isinstance(value, Mapping):
        return {str(name): item for name, item in value.items()}
    if inspect.isroutine(value):  # an Inspect scorer records the arguments of its factory
        return dict(getattr(value, "__registry_params__", {}))
    attributes = {
        "class": type(value).__qualname__,
        **getattr(value, "__dict__", {}),
        **(getattr(value, "__pydantic_private__", None) or {}),
    }
    # A cached property appears only once the object has been used.
    descriptors = {name for name in attributes if hasattr(getattr(type(value), name, 0), "func")}
    return {name: item for name, item in attributes.items() if name not in descriptors}


def _list_tool_calls(message: Mapping[str, Any]) -> list[tuple[str, dict[str, Any], Any]]:
    """Return the name, arguments and id of each tool call in an OpenAI-style `message`."""
    calls = []
    for call in message.get("tool_calls") or ():
        function = call.get("function") or call
        arguments: Any = function.get("arguments") or function.get("args") or {}
        with suppress(TypeError, ValueError):
            arguments = json.loads(arguments)
        arguments = arguments if isinstance(arguments, dict) else {"input": arguments}
        calls.append((function.get("name", ""), arguments, call.get("id")))
    return calls


def _build_inputs(sample: Sample) -> dict[str, Any]:
    """Return everything that the judged system was given, for libraries with one input field."""
    inputs = {"question": sample.task, "context": sample.context, "messages": sample.messages}
    return {name: value for name, value in inputs.items() if value or name == "question"}


async def _evaluate_deepeval(metric: Any, sample: Sample) -> MetricOutput:
    types = resolve_name("deepeval.test_case")
    results = {m["tool_call_id"]: m.get("content") for m in sample.messages if "tool_call_id" in m}

    def convert_tool_calls(messages: Sequence[Mapping[str, Any]]) -> list[Any]:
        return [
            types.ToolCall(name=name, input_parameters=arguments, output=results.get(call_id))
            for message in messages
            for name, arguments, call_id in _list_tool_calls(message)
        ]

    if isinstance(metric, resolve_name("deepeval.metrics:BaseConversationalMetric")):
        exchange = [("user", sample.task), ("assistant", sample.draft)]
        messages = sample.messages or [{"role": role, "content": text} for role, text in exchange]
        turns = [
            types.Turn(
                role=message["role"],
                content=format_value(message.get("content")),
                tools_called=convert_tool_calls([message]) or None,
            )
            for message in messages
            if message["role"] in ("user", "assistant")
        ]
        test_case = types.ConversationalTestCase(turns=turns, expected_outcome=sample.reference)
    else:
        columns = sample.columns
        context = sample.context or list(split_passages(columns.get("retrieval_context"))) or None
        expected_tools = [
            types.ToolCall(**{"name": tool} if isinstance(tool, str) else tool)
            for tool in columns.get("expected_tools", ())
        ]
        test_case = types.LLMTestCase(
            input=sample.task,
            actual_output=sample.draft,
            expected_output=sample.reference or columns.get("expected_output"),
            context=context,
            retrieval_context=context,
            tools_called=convert_tool_calls(sample.messages) if sample.messages else None,
            expected_tools=expected_tools or None,
        )
    metric = copy.copy(metric)  # it stores its result on itself, and calls run concurrently
    metric.score = metric.reason = metric.error = None
    has_indicator = "_show_indicator" in inspect.signature(metric.a_measure).parameters
    try:
        score = await metric.a_measure(
            test_case, **{"_show_indicator": False} if has_indicator else {}
        )
    except NotImplementedError:
        score = await run_in_thread(partial(metric.measure, test_case))
    if metric.error:
        raise MetricError(metric.error)
    metric.score = score if metric.score is None else metric.score
    return MetricOutput(metric.score, metric.reason, metric.is_successful())


def _list_ragas_fields(metric: Any) -> list[str]:
    if hasattr(metric, "required_columns"):  # the legacy metrics, which take a sample object
        columns = metric.get_required_columns(with_optional=True).values()
        return sorted({name for names in columns for name in names})
    if hasattr(metric, "get_variables") and not hasattr(metric, "_func") and metric.prompt:
        cause = "takes its `llm` with each call: call it from a judge function"
        raise InvalidInputError(cause, file=metric.name)
    return list(inspect.signature(getattr(metric, "_func", metric.ascore)).parameters)


async def _evaluate_ragas(metric: Any, sample: Sample) -> MetricOutput:
    is_legacy = hasattr(metric, "required_columns")
    if is_legacy:
        is_multi_turn = not hasattr(metric, "single_turn_ascore")
    else:
        parameter = inspect.signature(metric.ascore).parameters.get("user_input")
        is_multi_turn = parameter is not None and "Message" in str(parameter.annotation)
    values = {
        "user_input": _convert_ragas_messages(sample.messages) if is_multi_turn else sample.task,
        "response": sample.draft,
        "retrieved_contexts": sample.context,
        "reference": sample.reference,
    }
    values = {**values, **sample.columns, **{name: item for name, item in values.items() if item}}
    fields = {name: values[name] for name in _list_ragas_fields(metric) if name in values}
    for name in fields.keys() & {"retrieved_contexts", "reference_contexts"}:
        fields[name] = list(split_passages(fields[name])) or None
    if not is_legacy:
        result = await metric.ascore(**fields)
        return MetricOutput(result.value, result.reason)
    if is_multi_turn:
        multi_turn_sample = resolve_name("ragas:MultiTurnSample")(**fields)
        return MetricOutput(await metric.multi_turn_ascore(multi_turn_sample))
    missing = [name for name in metric.required_columns["SINGLE_TURN"] if fields.get(name) is None]
    if missing:  # some metrics would score the row 0
        raise MetricError(f"the row has no {' or '.join(sorted(missing))}")
    single_turn_sample = resolve_name("ragas:SingleTurnSample")(**fields)
    return MetricOutput(await metric.single_turn_ascore(single_turn_sample))


def _convert_ragas_messages(messages: Sequence[Mapping[str, Any]]) -> list[Any]:
    types = resolve_name("ragas.messages")
    converted = []
    for message in messages:
        content = format_value(message.get("content"))
        if message["role"] == "assistant":
            calls = [types.ToolCall(name=n, args=args) for n, args, _ in _list_tool_calls(message)]
            converted.append(types.AIMessage(content=content, tool_calls=calls or None))
        else:
            message_type = types.ToolMessage if message["role"] == "tool" else types.HumanMessage
            converted.append(message_type(content=content))
    return converted


async def _evaluate_pydantic_evals(evaluator: Any, sample: Sample) -> MetricOutput:
    types, inputs = resolve_name("pydantic_evals.evaluators"), _build_inputs(sample)
    context = types.EvaluatorContext(
        name=None,
        inputs=inputs if len(inputs) > 1 else sample.task,
        metadata=sample.columns.get("metadata"),
        expected_output=sample.reference or sample.columns.get("expected_output"),
        output=sample.draft,
        duration=0.0,
        _span_tree=resolve_name("pydantic_evals.otel:SpanTree")(),
        attributes={},
        metrics={},
    )
    output = await run_in_thread(partial(evaluator.evaluate, context))
    output = await output if inspect.isawaitable(output) else output
    results = output.values() if isinstance(output, Mapping) else [output]
    return _combine_outputs(
        [MetricOutput(getattr(r, "value", r), getattr(r, "reason", None)) for r in results]
    )


def _combine_outputs(outputs: Sequence[MetricOutput]) -> MetricOutput:
    """Combine any number of assertions, which must all hold, with at most one score."""
    assertions = [output.score for output in outputs if isinstance(output.score, bool)]
    scores = [output.score for output in outputs if not isinstance(output.score, bool)]
    if len(scores) > 1 or not outputs:
        raise MetricError(f"the metric gave {len(scores)} scores; a judge gives one")
    passed = all(assertions) if assertions else None
    reasons = dict.fromkeys(str(output.reason) for output in outputs if output.reason)
    return MetricOutput(scores[0] if scores else passed, "\n".join(reasons), passed)


async def _evaluate_autoevals(scorer: Any, sample: Sample) -> MetricOutput:
    expected = sample.reference or sample.columns.get("expected")
    fields = {"output": sample.draft, "expected": expected, "input": sample.task}
    if sample.context:
        fields["context"] = sample.context
    client = getattr(scorer, "client", None) or resolve_name("autoevals.oai:_client_var").get(None)
    if "Async" in type(getattr(client, "openai", client)).__name__:
        score = await scorer.eval_async(**fields)
    else:
        score = await run_in_thread(partial(scorer.eval, **fields))
    if score.error:
        raise MetricError(score.error)
    return MetricOutput(score.score, (score.metadata or {}).get("rationale"))


async def _evaluate_inspect(scorer: Any, sample: Sample) -> MetricOutput:
    types = resolve_name("inspect_ai.model")
    if "state" not in inspect.signature(scorer).parameters:  # the factory, such as `includes`
        scorer = scorer()
    exchange = [("user", sample.task), ("assistant", sample.draft)]
    messages = sample.messages or [{"role": role, "content": text} for role, text in exchange]
    reference = sample.reference or sample.columns.get("target") or ""
    target = resolve_name("inspect_ai.scorer:Target")(reference)
    state = resolve_name("inspect_ai.solver:TaskState")(
        model=types.ModelName("none/none"),
        sample_id=0,
        epoch=1,
        input=sample.task,
        messages=await types.messages_from_openai(messages),
        target=target,
        output=types.ModelOutput.from_content("none", sample.draft),
        metadata={"context": "\n\n".join(sample.context), **sample.columns.get("metadata", {})},
    )
    if (score := await scorer(state, target)) is None:
        return MetricOutput(None)
    if score.value == "P":  # partial credit
        return MetricOutput(0.5, score.explanation, passed=False)
    grades = {"C": True, "I": False, "N": False}
    values = score.value.values() if isinstance(score.value, Mapping) else [score.value]
    return _combine_outputs([MetricOutput(grades.get(v, v), score.explanation) for v in values])


async def _evaluate_mlflow(scorer: Any, sample: Sample) -> MetricOutput:
    expectations = dict(sample.columns.get("expectations", {}))
    if sample.reference:
        expectations["expected_response"] = sample.reference
    fields = {"inputs": _build_inputs(sample), "outputs": sample.draft}
    result = await run_in_thread(partial(scorer.run, **fields, expectations=expectations or None))
    outputs = []
    for feedback in result if isinstance(result, list) else [result]:
        if error := getattr(feedback, "error", None):
            raise MetricError(getattr(error, "error_message", error))
        value = getattr(feedback, "value", feedback)
        value = {"yes": True, "no": False}.get(value, value) if isinstance(value, str) else value
        outputs.append(MetricOutput(value, getattr(feedback, "rationale", None)))
    output = _combine_outputs(outputs)
    pass_if = getattr(scorer, "pass_if", None)
    return output._replace(passed=pass_if(output.score)) if pass_if else output


_LIBRARIES = {
    "deepeval": MetricLibrary(
        _evaluate_deepeval, lambda _: ("expected_output", "retrieval_context", "expected_tools")
    ),
    "ragas": MetricLibrary(_evaluate_ragas, _list_ragas_fields),
    "pydantic_evals": MetricLibrary(
        _evaluate_pydantic_evals, lambda _: ("expected_output", "metadata")
    ),
    "autoevals": MetricLibrary(_evaluate_autoevals, lambda _: ("expected",)),
    "inspect_ai": MetricLibrary(_evaluate_inspect, lambda _: ("target", "metadata")),
    "mlflow": MetricLibrary(_evaluate_mlflow, lambda _: ("expectations",)),
}
