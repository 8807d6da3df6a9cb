"""Every command, registered once. A command's module is imported only when it is used."""

import sys
from pkgutil import resolve_name
from typing import Any, NamedTuple


class Command(NamedTuple):
    name: str
    """As typed. Two words make a subcommand, as in "debate join"."""
    target: str
    """`MODULE:NAME` within the package: a `Study` class, or a function in `cli`."""
    summary: str
    audit_file: str | None = None
    """The stem of the project file whose presence makes `audit` run this study."""

    def load_target(self) -> Any:
        return resolve_name(f"voirdire.{self.target}")

    def is_imported(self) -> bool:
        return f"voirdire.{self.target.partition(':')[0]}" in sys.modules


# In the order of `--help`, which is also the order in which an audit runs its studies.
SECTIONS = {
    "Is this answer right?": [
        Command(
            "grade",
            "cli.grade:grade_answers",
            "Grade a table of answers: accept, reject or defer.",
        ),
        Command(
            "gate run",
            "studies.gate:ScenarioStudy",
            "Test the grader against a scenario's contracts.",
        ),
        Command(
            "gate record",
            "studies.gate:RecordingStudy",
            "Record a live judge into a scenario's fixture.",
        ),
        Command(
            "gate calibrate",
            "studies.gate:GateCalibrationStudy",
            "Measure the grader and its judge against labels.",
        ),
    ],
    "Can I believe my judge, and can I make it better?": [
        Command("score", "studies.score:ScoreStudy", "Run a judge over a table."),
        Command(
            "calibrate",
            "studies.calibrate:CalibrateStudy",
            "Test a judge on drafts whose defects are known.",
            audit_file="calibration_drafts",
        ),
        Command(
            "plant",
            "cli.tools:plant_defects",
            "Make bad drafts from your good ones.",
        ),
        Command(
            "attack",
            "studies.attack:AttackStudy",
            "Find bad drafts that a judge accepts.",
            audit_file="calibration_drafts",
        ),
        Command(
            "patch",
            "studies.patch:PatchStudy",
            "Close a rubric's loopholes, and prove it.",
        ),
        Command(
            "suite",
            "studies.suite:SuiteStudy",
            "Check a judge against saved hacks and good drafts.",
        ),
        Command(
            "agree",
            "studies.agree:AgreeStudy",
            "Compare a judge with labels, and correct its pass rate.",
            audit_file="labels",
        ),
        Command("fit", "studies.fit:FitStudy", "Fit a better or cheaper judge to labels."),
    ],
    "Which system is better, given that the judge is imperfect?": [
        Command(
            "rank",
            "studies.rank:RankStudy",
            "Rank systems, correcting the judge with a few labels.",
        ),
    ],
    "Did the pattern earn its calls?": [
        Command(
            "compare",
            "studies.compare:CompareStudy",
            "Compare a refinement loop with baselines of equal cost.",
            audit_file="tasks",
        ),
        Command(
            "trace",
            "studies.trace:TraceStudy",
            "Classify each round of a judge's loop.",
            audit_file="tasks",
        ),
        Command(
            "shootout",
            "studies.shootout:ShootoutStudy",
            "Compare single shot, vote and debate at equal cost.",
            audit_file="questions",
        ),
        Command(
            "consensus",
            "studies.consensus:ConsensusStudy",
            "Cluster sampled answers, and sweep the threshold.",
            audit_file="tasks",
        ),
        Command(
            "debate join",
            "studies.debate:DebateStudy",
            "Take part in a debate between processes or people.",
        ),
        Command(
            "debate check",
            "cli.tools:check_debate",
            "Check a debate's record against the protocol.",
        ),
    ],
    "Projects and runs": [
        Command(
            "init",
            "cli.tools:init_project",
            "Write a small working project to start from.",
        ),
        Command(
            "audit",
            "studies.audit:AuditStudy",
            "Run every study that a project has files for.",
        ),
        Command(
            "review",
            "cli.tools:review_run",
            "Label or decide the items that need a person.",
        ),
        Command(
            "report",
            "cli.tools:report_run",
            "Render a stored run again, or compare two runs.",
        ),
        Command(
            "schema",
            "cli.tools:print_schema",
            "Print the JSON Schema of an input file.",
        ),
    ],
}

COMMANDS = [command for section in SECTIONS.values() for command in section]
STUDIES = [command for command in COMMANDS if command.target.startswith("studies.")]
