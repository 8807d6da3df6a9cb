"""`grade`: the grader over a table of answers."""


def __getattr__(name: str) -> object:
    # The result imports pydantic, which rule-based grading must start without.
    if name != "RESULT":
        raise AttributeError(name)
    from voirdire.studies.grade.result import GradeResult

    return GradeResult
