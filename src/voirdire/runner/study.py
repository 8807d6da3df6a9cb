"""The `Study` protocol, and the steps from a study's options to its result."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from inspect import Parameter
from typing import TYPE_CHECKING, Any, Protocol, cast

from pydantic import BaseModel

from voirdire.core.storage import StrPath
from voirdire.runner.job import Job, RunOptions

if TYPE_CHECKING:
    from voirdire.data.project import Project
    from voirdire.report.result import Result


class Study[O: RunOptions, R: Result](Protocol):
    """Plans a job from options. Its docstring is the help of its command and Python function."""

    name: str
    """The name of its results, its default run directory and its block in config.json."""
    options_type: type[O]
    settings_type: type[BaseModel] | None = None
    """The model of that block. If `options_type` inherits from it, the block sets defaults."""
    output_patterns: Sequence[str] = ()
    """Globs of its sheets and files, which are checked for a person's edits before any call."""

    def plan_job(self, project: Project, options: O) -> Job[R]:
        """Read and validate every input, without calling a model or writing a file."""
        ...

    def plan_audit_job(
        self, project: Project, options: O, earlier_results: Mapping[str, Result]
    ) -> Job[R] | None:
        """Plan the study as part of an audit, or return None if it does not apply.

        The positional option is the project directory, and `out` is the audit's run directory.
        `earlier_results` is empty now, and has the preceding studies' results when the job runs.
        """
        return self.plan_job(project, options)

    def resolve_options(self, options: O) -> O:
        """Derive the run options that depend on other options, before the project is loaded."""
        return options

    def find_project_directory(self, options: O) -> StrPath | None:
        """Return the directory whose config.json applies, or None for the default config."""
        return getattr(options, "folder", None)

    def export_result(self, result: R, options: O) -> None:
        """Write the files outside the run directory that `options` ask for."""
        return

    def format_summary(self, result: R) -> list[str] | None:
        """Return the lines that the command prints, or None to render the result's views."""
        return None


def run_study[O: RunOptions, R: Result](study: Study[O, R], options: O) -> R:
    from voirdire.runner.execution import load_project, run_job  # not needed for `--help`

    options = study.resolve_options(options)
    project = load_project(study.find_project_directory(options), options)
    options = apply_config(study, project, options)
    job = study.plan_job(project, options)
    job = replace(job, output_patterns=[*study.output_patterns, *job.output_patterns])
    result = run_job(job, project, options)
    study.export_result(result, options)
    return result


def apply_config[O: RunOptions](study: Study[O, Any], project: Project, options: O) -> O:
    """Fill in the options that the caller omitted from the study's block in config.json."""
    if study.settings_type is None:
        return options
    settings = project.load_settings(study.name, study.settings_type)
    omitted = type(options).model_fields.keys() - options.model_fields_set
    return options.model_copy(
        update={name: getattr(settings, name) for name in settings.model_fields_set & omitted}
    )


class StudyFunction[**P, R](Protocol):
    """A study's public function: one positional input, then the fields of its options."""

    __name__: str

    def __call__(self, source: Any = ..., /, *args: P.args, **options: P.kwargs) -> R: ...


def create_function[**P, O: RunOptions, R: Result](
    study: Study[O, R], options_type: Callable[P, O], *, name: str | None = None
) -> StudyFunction[P, R]:
    """Create the public function of `study`, named `name` or else after the study.

    Type checkers take the function's keywords from `options_type`.
    """
    signature = _build_signature(study)

    def run(*args: Any, **options: Any) -> R:
        positional = signature.bind_partial(*args).arguments
        arguments = dict(**positional, **options)
        return run_study(study, study.options_type.parse_arguments(arguments))

    fields = study.options_type.model_fields
    parameter_lines = [f"    {key}: {fields[key].description}" for key in signature.parameters]
    run.__name__ = run.__qualname__ = name or study.name
    run.__module__ = type(study).__module__
    run.__doc__ = "\n".join([inspect.getdoc(study) or "", "", "Args:", *parameter_lines])
    run.__annotations__ = {key: p.annotation for key, p in signature.parameters.items()}
    vars(run)["__signature__"] = signature
    return cast(StudyFunction[P, R], run)


def _build_signature(study: Study[Any, Any]) -> inspect.Signature:
    parameters = []
    for name in study.options_type.list_field_names():
        field = study.options_type.model_fields[name]
        kind = Parameter.POSITIONAL_OR_KEYWORD if field.kw_only is False else Parameter.KEYWORD_ONLY
        default = (
            Parameter.empty if field.is_required() else field.get_default(call_default_factory=True)
        )
        parameters.append(Parameter(name, kind, default=default, annotation=field.annotation))
    (result_type,) = inspect.signature(study.plan_job).return_annotation.__args__
    return inspect.Signature(parameters, return_annotation=result_type)
