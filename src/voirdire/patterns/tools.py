"""Answering with tools: a calculator that never executes its input, or the user's functions."""

import ast
import asyncio
import inspect
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from decimal import Context, Decimal
from fractions import Fraction
from functools import partial
from typing import Any, NamedTuple

from voirdire.models.calls import Failure, FailureKind
from voirdire.models.client import ModelClient
from voirdire.models.functions import UserFunction, format_exception
from voirdire.models.prompts import (
    Schema,
    build_enum_schema,
    build_object_schema,
    escape_control_tokens,
    wrap_in_tag,
)
from voirdire.patterns.problem import (
    TEMPERATURE,
    Pattern,
    PatternResult,
    Problem,
    SampledAnswer,
    count_votes,
)

MAX_EXPRESSION_LENGTH = 500
MAX_BITS = 4096
MAX_DECIMAL_EXPONENT = 1000

_SPELLINGS = str.maketrans({"^": "**", "×": "*", "x": "*", "÷": "/", "−": "-", "$": ""})
_THOUSANDS = re.compile(r"(?<=\d),(?=\d{3}(?!\d))")
_PERCENT = re.compile(r"(\d+(?:\.\d+)?)%(?!\s*[\d(])")
_DIGITS = Context(prec=15)

Tool = Callable[[str], Any]
"""Plain or async. The model is shown its name and the first paragraph of its docstring."""

DEFAULT_MAX_STEPS = 3
TOOL_TIMEOUT = 60  # seconds
MAX_RESULT_LENGTH = 4000  # characters
NO_TOOL = "none"

_CHOICE_PROMPT = """You have these tools:
{tools}

{question}

{uses}Do not answer yet. Write the {field} that you need for this question.
Reply in JSON, with the keys "tool" and "{field}".{done}"""
_STOP_INSTRUCTION = f'\nIf the results so far are enough, the tool is "{NO_TOOL}".'
_RESULTS_TEMPLATE = "Tools gave this data:\n{results}\n\n"


class _UnsupportedExpressionError(Exception):
    """The message is shown to the model, and so is part of later call keys."""


def calculator(expression: str) -> str:
    """Works out an arithmetic expression made of numbers, brackets and + - * / ^. No words."""
    if len(expression) > MAX_EXPRESSION_LENGTH:
        return f"error: longer than {MAX_EXPRESSION_LENGTH} characters"
    source = _THOUSANDS.sub("", expression.partition("=")[0].translate(_SPELLINGS))
    source = " ".join(_PERCENT.sub(r"(\1/100)", source).split())
    try:
        value = _evaluate(ast.parse(source, mode="eval").body, source)
    except ZeroDivisionError:
        return "error: division by zero"
    except OverflowError:
        return "error: the number is too large"
    except _UnsupportedExpressionError as error:
        return f"error: {error}"
    except SyntaxError, ValueError, ArithmeticError, RecursionError, MemoryError:
        return "error: not an arithmetic expression"
    if value.denominator == 1:
        return str(value)
    return f"{_DIGITS.divide(value.numerator, value.denominator):f}"


def _evaluate(node: ast.expr, source: str) -> Fraction:
    value: Fraction | Decimal | int
    match node:
        case ast.Constant(int(value)) if not isinstance(value, bool):
            pass
        case ast.Constant(float()):
            value = Decimal(ast.get_source_segment(source, node) or "")  # exactly as written
            if abs(value.adjusted()) >= MAX_DECIMAL_EXPONENT:
                raise OverflowError
        case ast.UnaryOp(ast.USub(), operand):
            value = -_evaluate(operand, source)
        case ast.UnaryOp(ast.UAdd(), operand):
            value = _evaluate(operand, source)
        case ast.BinOp(left, sign, right) if type(sign) in _OPERATIONS:
            value = _OPERATIONS[type(sign)](_evaluate(left, source), _evaluate(right, source))
        case _:
            raise _UnsupportedExpressionError("only numbers, brackets and + - * / ^ are allowed")
    if _count_bits(fraction := Fraction(value)) > MAX_BITS:
        raise OverflowError
    return fraction


def _compute_power(base: Fraction, exponent: Fraction) -> Fraction | Decimal:
    if _count_bits(base) * abs(exponent) > MAX_BITS:
        raise OverflowError
    if exponent.denominator == 1:
        return base**exponent.numerator
    if base <= 0:
        raise _UnsupportedExpressionError("a root needs a number above zero")
    return _DIGITS.power(*(Decimal(part.numerator) / part.denominator for part in (base, exponent)))


def _count_bits(value: Fraction) -> int:
    return max(value.numerator.bit_length(), value.denominator.bit_length())


_OPERATIONS: dict[type, Callable[[Fraction, Fraction], Fraction | Decimal | int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: _compute_power,
}


class ToolUse(NamedTuple):
    tool: str
    input: str
    result: str


@dataclass(frozen=True, slots=True)
class ToolAnswer(PatternResult):
    uses: Sequence[ToolUse] = ()


@dataclass(frozen=True)
class ToolLoop(Pattern[ToolAnswer]):
    """Calls up to `max_steps` of `tools`, then answers. `with_tools` documents the fields."""

    tools: Sequence[Tool] = (calculator,)
    max_steps: int = DEFAULT_MAX_STEPS
    role: str = "generator"
    temperature: float = TEMPERATURE

    def estimate_calls(self) -> int:
        return self.max_steps + 1

    async def generate_output(self, client: ModelClient, problem: Problem) -> ToolAnswer:
        tools = {getattr(tool, "__name__", type(tool).__name__): tool for tool in self.tools}
        samples: list[SampledAnswer] = []
        uses: list[ToolUse] = []
        for _ in range(self.max_steps):
            prompt, schema, field = _build_choice_request(problem, tools, uses)
            sample, choice = await problem.request_decision(
                client, prompt, role=self.role, schema=schema
            )
            samples.append(sample)
            name, tool_input = (choice["tool"], choice[field]) if choice else (NO_TOOL, "")
            if name == NO_TOOL or any(use[:2] == (name, tool_input) for use in uses):
                break
            result = await _run_tool(client, name, tools[name], tool_input)
            if isinstance(result, Failure):
                samples[-1] = sample._replace(failure=result)
                break
            uses.append(ToolUse(name, tool_input, result))
        # Without a tool result, the answer would be wrongly attributed to the tool.
        if uses and samples[-1].has_response:
            prompt = _format_uses(uses) + problem.prompt
            sample = await problem.sample_answer(
                client, prompt, role=self.role, temperature=self.temperature, sample=0
            )
            samples.append(sample)
        return ToolAnswer(count_votes(last.answer for last in samples[-1:]), samples, None, uses)


async def with_tools(
    client: ModelClient,
    question: str | Problem,
    *,
    tools: Sequence[Tool] = (calculator,),
    steps: int = DEFAULT_MAX_STEPS,
    role: str = "generator",
    temperature: float = TEMPERATURE,
) -> ToolAnswer:
    """Call at least one tool, then answer with the results in the prompt.

    Args:
        client: The model client.
        question: The question, or a `Problem` that also sets the instruction, seed and kind.
        tools: Functions of one string, sync or async. The model writes their input.
        steps: The maximum number of tool calls. Choosing each takes one model call.
        role: The role or model that chooses the tools and answers.
        temperature: The temperature of the final answer.
    """
    pattern = ToolLoop(tools, steps, role, temperature)
    return await pattern.generate_output(client, Problem.from_question(question))


def _build_choice_request(
    problem: Problem, tools: Mapping[str, Tool], uses: Sequence[ToolUse]
) -> tuple[str, Schema, str]:
    """Return the prompt and schema that ask for the next tool, and the field of its input."""
    # A small model writes a far better "expression" than it does an "input".
    names = {next(iter(inspect.signature(tool).parameters), "tool") for tool in tools.values()}
    field = names.pop() if len(names) == 1 and "tool" not in names else "input"
    prompt = _CHOICE_PROMPT.format(
        tools="\n".join(f"{name}: {_describe_tool(tool)}" for name, tool in tools.items()),
        question=escape_control_tokens(problem.question),
        uses=_format_uses(uses),
        field=field,
        done=_STOP_INSTRUCTION if uses else "",
    )
    choices = build_enum_schema([*tools, NO_TOOL] if uses else [*tools])
    return prompt, build_object_schema(tool=choices, **{field: {"type": "string"}}), field


async def _run_tool(client: ModelClient, name: str, tool: Tool, tool_input: str) -> str | Failure:
    try:
        async with asyncio.timeout(TOOL_TIMEOUT):
            result = await UserFunction(name, partial(tool, tool_input)).run({})
    except Exception as error:
        reason = client.record_failure(f"the tool '{name}' raised {format_exception(error)}")
        return Failure(FailureKind.RAISED, reason)
    return "nothing was found" if result is None else str(result)[:MAX_RESULT_LENGTH]


def _describe_tool(tool: Tool) -> str:
    return " ".join((inspect.getdoc(tool) or "Takes a text.").partition("\n\n")[0].split())


def _format_uses(uses: Sequence[ToolUse]) -> str:
    results = "\n".join(f"{use.tool}: {use.input} = {use.result}" for use in uses)
    return _RESULTS_TEMPLATE.format(results=wrap_in_tag("results", results)) if uses else ""
