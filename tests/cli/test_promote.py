import json
import shutil
import subprocess
import sys

import pytest
from typer.testing import CliRunner

import whyrl
from whyrl.cli import app
from whyrl.errors import InputError
from whyrl.recipe.sections import PromoteConfig
from whyrl.runs.folder import RunFolder, read_lines, write_lines
from whyrl.runs.records import Intervention, write_interventions


def promote(run, *flags):
    return CliRunner().invoke(app, ["promote", str(run), *flags], catch_exceptions=False)


def decision(run):
    result = promote(run, "--json")
    document = json.loads(result.stdout)
    assert result.exit_code == {"promote": 0, "reject": 1}[document["verdict"]]
    return document


def write_run(
    folder,
    *,
    items=500,
    after=0.6,
    other=0.5,
    zero_variance=0.3,
    kl=0.05,
    truncated=0.0,
    no_answer=0.0,
    collapse=False,
    **limits,
):
    """A finished run that went from 0.4 to `after` on its target set, and from 0.5 to `other` on another."""
    (folder / "model").mkdir(parents=True)
    manifest = {
        "format_version": 1,
        "framework": "whyrl",
        "algorithm": {"name": "grpo", "kl_coef": 0.01 if kl else 0.0},
        "eval_items": {"heldout": items, "other": items},
        "target_set": "heldout",
        "promote": PromoteConfig(**limits).model_dump(),
    }
    (folder / "manifest.json").write_text(json.dumps(manifest))
    (folder / "recipe.toml").write_text("")
    (folder / "preflight.json").write_text('{"format_version": 1, "findings": []}')
    rewards = {step: 0.02 if collapse and step > 25 else 0.4 + step / 200 for step in range(1, 41)}
    steps = [
        {"step": step, "reward": reward, "zero_variance": zero_variance, "kl": kl} for step, reward in rewards.items()
    ]
    write_lines(folder / "metrics.jsonl", steps)
    for name, rate in {
        "before/heldout": 0.4,
        "after/heldout": after,
        "before/other": 0.5,
        "after/other": other,
    }.items():
        rows = [
            {
                "id": n,
                "score": float(n < rate * items),
                "truncated": n < truncated * items,
                "no_answer": n < no_answer * items,
            }
            for n in range(items)
        ]
        write_lines(folder / "evals" / f"{name}.jsonl", rows)
    return folder


def test_a_good_run_passes_every_gate(tmp_path):
    assert {gate["status"] for gate in decision(write_run(tmp_path))["gates"].values()} == {"passed"}
    assert promote(tmp_path).stdout.split()[0] == "PROMOTE"


@pytest.mark.parametrize(
    ("changes", "gate"),
    [
        ({"items": 100}, "items"),
        ({"after": 0.404}, "gain"),  # within noise
        ({"min_gain": 0.3}, "gain"),
        ({"other": 0.45}, "regression"),
        ({"zero_variance": 0.97}, "variance"),
        ({"kl": 0.2, "max_kl": 0.1}, "kl"),
        ({"no_answer": 0.06}, "format"),
        ({"truncated": 0.2}, "truncation"),
        ({"collapse": True}, "doctor"),
    ],
)
def test_each_gate_stops_its_fault_unless_skipped(tmp_path, changes, gate):
    assert set(decision(write_run(tmp_path / "a", **changes))["failed"]) - ({"doctor"} - {gate}) == {gate}
    assert decision(write_run(tmp_path / "b", **changes, skip=[gate]))["gates"][gate]["status"] == "off"


def test_failures_are_named_with_their_numbers(tmp_path):
    shown = " ".join(promote(write_run(tmp_path, items=100)).stdout.split())
    assert "failed items `heldout` has 100 scored items; it needs 500." in shown


def test_missing_data_does_not_pass(tmp_path):
    (write_run(tmp_path) / "evals/after/other.jsonl").unlink()
    document = decision(tmp_path)
    assert (document["failed"], document["gates"]["regression"]["status"]) == (["regression"], "unmeasured")


def test_a_run_without_a_reference_says_that_kl_is_off(tmp_path):
    assert decision(write_run(tmp_path, kl=0.0))["gates"]["kl"]["status"] == "off"


def test_an_unfinished_run_is_rejected_and_another_folder_is_refused(tmp_path):
    shutil.rmtree(write_run(tmp_path / "run") / "model")
    assert decision(tmp_path / "run")["failed"] == ["finished"]
    with pytest.raises(InputError, match="not a whyrl run"):
        promote(tmp_path)


def test_gates_are_those_from_before_the_run(tmp_path, tiny_model):
    import tiny

    run = tmp_path / "run"
    whyrl.train(tiny.write_recipe(tmp_path, tiny_model(), promote__min_items=7), run)
    before = decision(run)
    assert before["gates"]["items"] | {"evidence": ""} == {"status": "failed", "evidence": "", "value": 6, "limit": 7}
    assert "unmeasured" not in {gate["status"] for gate in before["gates"].values()}
    (run / "recipe.toml").write_text((run / "recipe.toml").read_text().replace("min_items = 7", "min_items = 1"))
    assert decision(run) == before
    whyrl.train(run / "recipe.toml", run, resume=True)
    assert decision(run) == before


def test_it_needs_no_pytorch(tmp_path):
    code = "import sys, whyrl.evaluation.promote as p; p.decide_promotion(p.Path(sys.argv[1]))"
    code += "; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code, write_run(tmp_path)], check=True)


def test_the_gain_has_the_interval_that_compare_gives(tmp_path):
    evidence = decision(write_run(tmp_path))["gates"]["gain"]["evidence"]
    low, high = json.loads(CliRunner().invoke(app, ["compare", str(tmp_path), "--json"]).stdout)["sets"]["heldout"][
        "ci"
    ]
    assert f"({low:+.3f} to {high:+.3f})" in evidence


def test_an_edited_grader_is_named_and_leaves_the_gain_unmeasured(tmp_path):
    write_run(tmp_path)
    for when, grader in (("before", "strict"), ("after", "lenient")):
        path = tmp_path / "evals" / when / "heldout.jsonl"
        write_lines(path, [row | {"method": {"grader": grader}} for row in read_lines(path)])
    gain = decision(tmp_path)["gates"]["gain"]
    assert gain["status"] == "unmeasured"
    assert "another grader" in gain["evidence"]


def test_a_kl_term_that_the_guard_added_is_judged(tmp_path):
    folder = RunFolder(write_run(tmp_path, kl=0.0))
    write_lines(folder.metrics, [row | {"kl": 0.9} for row in read_lines(folder.metrics)])
    change = ({"algorithm.kl_coef": 0.0}, {"algorithm.kl_coef": 0.01})
    write_interventions(folder, [Intervention("rollback", 9, "reward-collapse", "", "weak-kl-anchor", 0, *change)])
    assert decision(tmp_path)["gates"]["kl"]["status"] == "failed"


def test_a_run_that_the_guard_stopped_is_reported_as_stopped(tmp_path):
    shutil.rmtree(write_run(tmp_path) / "model")
    write_interventions(RunFolder(tmp_path), [Intervention("stop", 40, "reward-collapse", "", None, 20)])
    assert "guard stopped it at step 40" in decision(tmp_path)["gates"]["finished"]["evidence"]
