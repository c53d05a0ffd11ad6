import html

import pandas as pd
from hypothesis import given, settings
from hypothesis import strategies as st

from vae_eval.protocol.flags import FLAGS
from vae_eval.results import Verdict

USES = "embedding integration denoising differential_expression generation mapping perturbation alignment".split()
TEXT = st.lists(st.sampled_from(["cells", "a", "'CD4\nT'", "x" * 150, "<b>"]), min_size=1, max_size=150).map(" ".join)


def stored(summary, next_step, reasons, statuses, flags, **code):
    uses = pd.DataFrame({"status": statuses, "baseline": "", "reason": reasons}, USES[: len(reasons)])
    outcome = pd.DataFrame([{"status": "fail", "summary": summary, "next_step": next_step, **code}])
    tables = {"outcome": outcome, "flags": pd.DataFrame({"flag": flags})}
    return Verdict("gates", tables=tables | ({"uses": uses} if reasons else {}))


@settings(max_examples=40, deadline=None)
@given(
    TEXT,
    TEXT,
    st.lists(st.tuples(TEXT, st.sampled_from(["fit", "limited", "untested"])), max_size=8),
    st.integers(0, len(FLAGS)),
    st.integers(0, 7),
)
def test_any_verdict_fits_one_screen_with_all_its_uses_and_code(summary, advice, uses, n_flags, n_statements):
    code = "\n".join(f"step_{i}()" for i in range(n_statements))
    reasons, statuses = [f"{i} {reason}" for i, (reason, _) in enumerate(uses)], [status for _, status in uses]
    verdict = stored(summary, f"{advice}\n{code}", reasons, statuses, list(FLAGS)[:n_flags], code=code)
    lines = str(verdict).splitlines()
    assert len(lines) <= 25 and max(map(len, lines)) <= 100
    assert all(any(line.startswith(f"  {use.replace('_', ' ')} ") for line in lines) for use in USES[: len(uses)])
    assert "\n".join(line.strip() for line in lines if "step_" in line) == code
    assert "<b>" not in verdict._repr_html_()


def test_why_a_use_is_fit_gives_way_before_any_sentence_is_cut():
    reasons = [f"Reason {i} is {'very ' * 30}long." for i in range(8)]
    text = str(stored("Usable.", "Use it.", reasons, ["limited"] + ["fit"] * 7, []))
    assert "..." not in text and "Reason 0" in text and "Reason 1" not in text


def test_a_finding_is_printed_once():
    reasons = ["The latent is empty.", "Not run.", "Not run.", "Pass labels."]
    verdict = stored("Do not use it: the latent is empty.", "Pass labels.", reasons, ["unfit"] * 4, [])
    for text in str(verdict), verdict._repr_html_():
        assert [text.count(finding) for finding in ("latent is empty", "Not run", "Pass labels")] == [1, 1, 1]


def test_the_details_have_every_check_in_the_words_of_the_table(judged):
    verdict = judged.verdict
    short, details = (" ".join(str(each).split()) for each in (verdict, verdict.details()))
    assert len(str(verdict).splitlines()) <= 25 and "..." not in short
    assert details.startswith(short[: short.index(" The checks and notes")])
    for check in verdict.checks.itertuples():
        assert html.escape(check.reason) in verdict.details()._repr_html_()
    assert {line.split()[0].rstrip(",") for line in str(verdict.details()).splitlines() if line.strip()} >= set(
        verdict.checks["status"]
    )
    assert "needs >= 0.25" in details
