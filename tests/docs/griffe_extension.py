"""Shows the docs build what exists only at run time: lazy exports, and studies' functions."""

import inspect
import re
from annotationlib import type_repr
from pkgutil import resolve_name
from types import SimpleNamespace
from typing import get_type_hints

import griffe

import voirdire
from voirdire.runner.job import RunOptions


class RuntimeObjects(griffe.Extension):
    def on_package(self, *, pkg, **_):
        if pkg.name != "voirdire":
            return
        pkg.exports = sorted(voirdire.__all__)
        for name in pkg.exports:
            member = pkg[name].final_target
            if member.is_attribute and inspect.isfunction(value := resolve_name(member.path)):
                member.parent.set_member(member.name, build_function(member.name, value))


def build_function(name, function):
    """Describe a function that `create_function` built from a study's options."""
    # The page lists the run options once, apart from those that a study describes differently.
    shared_names = [
        name
        for name, field in RunOptions.model_fields.items()
        if f"{name}: {field.description}" in function.__doc__
    ]
    parameters = [
        griffe.Parameter(
            parameter.name,
            annotation=format_type(parameter.annotation),
            kind=griffe.ParameterKind[parameter.kind.name.lower()],
            default=None if parameter.default is parameter.empty else repr(parameter.default),
        )
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name not in shared_names
    ]
    parameters.append(griffe.Parameter("run_options", kind=griffe.ParameterKind.var_keyword))
    text = re.sub(rf"\n    ({'|'.join(shared_names)}): .*", "", function.__doc__)
    docstring = griffe.Docstring(text, parser="google")
    returns = format_type(inspect.signature(function).return_annotation)
    return griffe.Function(
        name, parameters=griffe.Parameters(*parameters), returns=returns, docstring=docstring
    )


def format_type(annotation):
    """Return `annotation` without module names or pydantic's constraints."""
    annotated = SimpleNamespace(__annotations__={"type": annotation})
    return re.sub(r"\b[a-z_][\w.]*\.(?=\w)", "", type_repr(get_type_hints(annotated)["type"]))
