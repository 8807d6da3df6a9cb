"""The `grade` command, which prints its totals without loading the result."""

from voirdire.cli.app import build_flag_command
from voirdire.cli.quick import exit_with_grades
from voirdire.studies.grade.study import GradeOptions, run_grading

grade_answers = build_flag_command(
    GradeOptions, run_grading, exit_with_grades, run_grading.__doc__ or ""
)
