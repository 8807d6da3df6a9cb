"""The README's first command, on SmolLM3-3B."""

import pytest

pytestmark = [pytest.mark.real_model, pytest.mark.timeout(1200)]


def test_the_audit_finds_a_lenient_judge_and_fit_improves_it(cli, tmp_path):
    assert cli("init", tmp_path, "--example", "completeness").code == 0

    audit = cli("audit", tmp_path, "--json")
    assert (audit.code, audit.json["studies"]["agree"]["verdict"]) == (0, "do_not_trust")

    fit = cli("fit", tmp_path, "--json", "--offline")
    assert (fit.code, fit.json["verdict"]) == (0, "better")
    assert fit.json["held_out_accuracy"]["n"] == 120
