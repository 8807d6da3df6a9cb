"""`init` and `schema`: help with writing a project's files."""

from pathlib import Path
from typing import Any, Literal, get_args

from voirdire.core.errors import InvalidInputError, suggest_name
from voirdire.core.storage import StrPath, open_atomic

EXAMPLES = Path(__file__).parent.parent / "examples"
DEFAULT_EXAMPLE = "docstrings"

# A run's log holds every draft and reply.
GITIGNORE = b"runs/\n"

SchemaKind = Literal["config", "rubric", "scenario"]


def list_example_names() -> list[str]:
    """Return the names of the shipped example projects, sorted."""
    return sorted(path.name for path in EXAMPLES.iterdir() if path.is_dir())


def init(folder: StrPath, *, example: str = DEFAULT_EXAMPLE) -> list[Path]:
    """Copy a shipped example project, and return the paths of its files. Nothing is overwritten.

    Args:
        folder: The directory to write to.
        example: The example's name, such as "docstrings", "support" or "questions".
    """
    names = list_example_names()
    if example not in names:
        raise InvalidInputError(f"there is no example '{example}'. {suggest_name(example, names)}")
    target, source = Path(folder), EXAMPLES / example
    if target.exists() and not target.is_dir():
        raise InvalidInputError("is a file, not a directory", file=target)
    files = {
        target / path.relative_to(source): path.read_bytes()
        for path in sorted(source.rglob("*"))
        if path.is_file() and not {"__pycache__", "runs"} & set(path.relative_to(source).parts)
    }
    for path, content in files.items():
        if path.exists() and not (path.is_file() and path.read_bytes() == content):
            raise InvalidInputError(
                "exists, and would be overwritten. Choose an empty directory", file=path
            )
    for path, content in {**files, target / ".gitignore": GITIGNORE}.items():
        if not path.exists():
            with open_atomic(path) as file:
                file.write(content)
    return list(files)


def schema(kind: SchemaKind) -> dict[str, Any]:
    """Return the JSON Schema of an input file, for an editor's completion and validation.

    Args:
        kind: The kind of file. "rubric" also covers judge_rubric.json.
    """
    if kind not in (kinds := get_args(SchemaKind)):
        raise InvalidInputError(f"there is no schema '{kind}'. {suggest_name(kind, kinds)}")

    # Slow to import, and `init` needs none of them.
    from pydantic import BaseModel, Field, create_model
    from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
    from pydantic_core.core_schema import StringSchema

    from voirdire.data.project import Config
    from voirdire.data.rubric import Rubric
    from voirdire.runner.execution import load_settings_types
    from voirdire.studies.gate.scenario import Scenario

    class SchemaGenerator(GenerateJsonSchema):
        def str_schema(self, schema: StringSchema) -> JsonSchemaValue:
            """A number is read as text wherever text is expected, as in `canonical: 0.75`."""
            return super().str_schema(schema) | {"type": ["string", "number"]}

        def field_title_should_be_set(self, schema: Any) -> bool:
            return False  # it would only repeat the key

    models: dict[str, type[BaseModel]] = {"rubric": Rubric, "scenario": Scenario}
    if kind == "config":
        blocks: dict[str, Any] = {
            key: (settings_type, Field(default_factory=settings_type))
            for key, settings_type in load_settings_types().items()
        }
        models["config"] = create_model("Config", __base__=Config, **blocks)
    json_schema = models[kind].model_json_schema(schema_generator=SchemaGenerator)
    return {"$schema": SchemaGenerator.schema_dialect, **json_schema}
