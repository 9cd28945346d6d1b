import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

from whyrl.cli import app
from whyrl.doctor.catalogue import entries, entry
from whyrl.doctor.catalogue.search import MAX_CHARACTERS, explain
from whyrl.doctor.catalogue.terms import extract_terms
from whyrl.errors import InputError

TRACEBACK = """\
Traceback (most recent call last):
  File "/src/train.py", line 40, in <module>
    trainer.train(resume_from_checkpoint=checkpoint)
  File "/lib/trainer.py", line 812, in compute_loss
    entropy = entropy_from_logits(logits)
"""


def ids(query):
    return [match.id for match in explain(query)]


def run(*arguments, stdin=None):
    return CliRunner().invoke(app, ["explain", *arguments], input=stdin, catch_exceptions=False)


@pytest.mark.parametrize(
    ("text", "claims"),
    [
        ("loss and grad_norm are both 0.0", {"loss:zero", "gradient:zero"}),
        ("entropy climbs, reward falls", {"entropy:up", "reward:down"}),
        ("reward rose but then dropped", {"reward:up", "reward:down"}),
        ("zero reward and high entropy", {"reward:zero", "entropy:huge", "entropy:up"}),
        ("accuracy isn't improving", {"accuracy:flat"}),
        ("KL never stops growing", {"kl:up"}),
        ("the gradient is not zero", {"gradient:nonzero"}),
        ("response_length/clip_ratio rises", {"truncated:up"}),
        ("actor/pg_clipfrac rises", {"clipping:up"}),
    ],
)
def test_each_signal_is_paired_with_its_state(text, claims):
    assert {term for term in extract_terms(text) if ":" in term and not term.endswith(":low")} == claims


@pytest.mark.parametrize(
    ("query", "best"),
    [
        ("entropy goes through the roof", "entropy-explosion"),
        ("entropy nosedives and the samples all look alike", "entropy-collapse"),
        ("entropy fell a lot but validation is still climbing", "productive-sharpening"),
        ("the run has collapsed", "reward-collapse"),
        ("replies keep shrinking in length", "length-collapse"),
        ("loss prints 0.0 while the gradient norm is nonzero", "loss-near-zero"),
        ("advantages and gradient norm print 0.0", "no-reward-variance"),
    ],
)
def test_the_direction_decides_between_look_alikes(query, best):
    assert ids(query)[0] == best


@pytest.mark.parametrize(
    ("query", "best", "opposite"),
    [
        ("KL coefficient too high, model does not learn", "strong-kl-anchor", "weak-kl-anchor"),
        ("is my beta of 0.5 way too large?", "strong-kl-anchor", "weak-kl-anchor"),
        ("after I increased kl_coef the reward went flat", "strong-kl-anchor", "weak-kl-anchor"),
        ("the KL penalty is too weak", "weak-kl-anchor", "strong-kl-anchor"),
        ("too small a beta", "weak-kl-anchor", "strong-kl-anchor"),
        ("temperature too high", "high-temperature", "sampling-override"),
        ("temperature is too low", "sampling-override", "high-temperature"),
        ("entropy coefficient too large", "entropy-bonus", "unchecked-sharpening"),
        ("entropy bonus too small", "unchecked-sharpening", "entropy-bonus"),
        ("length penalty too harsh", "penalty-outweighs-task", "length-bias"),
    ],
)
def test_a_setting_that_is_too_high_or_too_low_rules_out_the_opposite_entry(query, best, opposite):
    assert ids(query)[0] == best
    assert opposite not in ids(query)


def test_a_remedy_that_failed_is_not_blamed():
    assert ids("KL explodes even with a high beta")[0] == "kl-blowup"


def test_a_learning_rate_that_is_too_high_is_not_to_be_raised():
    assert "raise it" not in explain("learning rate too high")[0].fix
    assert "Raise the rate" in explain("learning rate too low")[0].fix


@pytest.mark.parametrize(
    ("query", "best"),
    [
        ("reward sign flipped", "inverted-reward"),
        ("I think my reward is backwards", "inverted-reward"),
        ("the sign of the loss keeps flipping", "loss-near-zero"),
        ("should I keep training or stop", "when-to-stop"),
        ("when do I stop the run?", "when-to-stop"),
        ("would it help to train longer", "when-to-stop"),
        ("routing drift", "routing-flips"),
        ("the model does not stop generating", "eos-mismatch"),
        ("my model keeps saying one odd word more and more", "rewarded-phrase"),
        ("it overuses the word delve since RL", "rewarded-phrase"),
        ("identical completions get different rewards", "unreliable-reward"),
    ],
)
def test_a_question_finds_the_entry_that_answers_it(query, best):
    assert ids(query)[0] == best


def test_a_known_error_gets_its_own_advice():
    error = "TypeError: unit_reward() missing 1 required positional argument: 'units'"
    best = json.loads(run(error, "--json").stdout)["matches"][0]
    assert best["id"] == "reward-interface"
    assert "`units`" in best["summary"] and "`units`" in best["fix"]
    assert "no column units" in " ".join(run(error).stdout.replace("`", "").split())


def test_a_warning_leads_to_its_entry():
    assert ids("Failed to parse gold solution: see the figure")[0] == "bad-reference"


def test_every_id_finds_itself():
    for each in entries():
        assert ids(each.id)[0] == each.id


def test_every_description_finds_its_entry():
    assert not [(each.id, text) for each in entries() for text in each.described_as if each.id not in ids(text)]


@pytest.mark.parametrize("spelling", ["Stale_Weights", "stale weights", "stale-wieghts", " `stale-weights`\n"])
def test_an_id_may_be_spelt_loosely(spelling):
    assert ids(spelling)[0] == "stale-weights"


def test_a_typo_does_not_change_the_matches():
    assert ids("the gradiant explodes and entrpy climbs") == ids("the gradient explodes and entropy climbs")


def test_a_symptoms_id_brings_its_causes():
    assert ids("kl-blowup")[1:] == entry("kl-blowup").causes[:4]


@pytest.mark.parametrize(
    ("error", "best"),
    [
        ("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 3.00 GiB", "out-of-memory"),
        ("OSError: [Errno 28] No space left on device", "disk-full"),
        ("OSError: No\u00a0space\u00a0left\u00a0on\u00a0device", "disk-full"),
        ("[Rank 3] Watchdog caught collective operation timeout: WorkNCCL(OpType=ALLREDUCE)", "collective-hang"),
        ("RuntimeError: probability tensor contains either `inf`, `nan` or element < 0", "non-finite-logits"),
        ("ValueError: output_size = 192 is not divisible by weight quantization block_n = 128", "fp8-block-size"),
        ("ImportError: flash_attn_2_cuda.so: undefined symbol: _ZN3c10", "version-drift"),
        ("ValueError: generation_batch_size (6) must be divisible by num_generations (4).", "batch-shape"),
        ("KeyError: 'frobnicate'", "crash"),
    ],
)
def test_a_traceback_is_judged_by_its_error_and_not_its_frames(error, best):
    found = ids(TRACEBACK + error)
    assert found[0] == best
    assert "resume-state" not in found


@pytest.mark.parametrize(
    ("row", "best"),
    [
        ("{'loss': 0.0, 'grad_norm': 0.7, 'reward': 0.4, 'reward_std': 0.3, 'kl': 0.0}", "loss-near-zero"),
        ("{'loss': '0', 'grad_norm': '0', 'reward': '0.5', 'frac_reward_zero_std': '1'}", "no-reward-variance"),
        ("{'loss': 0.3, 'grad_norm': nan, 'reward': 0.4, 'epoch': 0.1}", "non-finite"),
        ("step:7 - actor/entropy:np.float64(9.1) - actor/lr:1e-06 - critic/score/mean:0.1", "entropy-explosion"),
    ],
)
def test_a_row_of_metrics_is_judged_by_its_values(row, best):
    assert ids(row)[0] == best


@pytest.mark.parametrize(
    "query", ["how do I bake sourdough bread", "qzxv", "???", "what is the weather in Paris today"]
)
def test_nothing_matches_what_is_off_topic(query):
    assert ids(query) == []


@given(st.text(min_size=1).filter(str.strip) | st.from_regex(r"(kl|loss| |:|-|\.|e|\d|%|not)+x", fullmatch=True))
@settings(derandomize=True, deadline=None, max_examples=40)
def test_any_text_gives_at_most_five_distinct_matches(text):
    found = ids(text)
    assert len(set(found)) == len(found) <= 5


def test_the_development_cases_keep_their_recall():
    lines = (Path(__file__).parents[2] / "benchmarks" / "explain_cases.jsonl").read_text(encoding="utf-8").splitlines()
    hits = [bool(set(case["answers"]) & set(ids(case["symptom"]))) for case in map(json.loads, lines)]
    assert sum(hits) >= 0.9 * len(hits)


def test_json_gives_the_fix_for_the_framework():
    best = json.loads(run("length-cap", "--json", "--framework", "Unsloth").stdout)["matches"][0]
    assert best["id"] == "length-cap"
    assert best["fix"] == entry("length-cap").fix_for("trl")


def test_the_terminal_shows_the_best_in_full_and_the_rest_in_brief():
    shown = run("truncation", "--framework", "verl").stdout
    assert "data.max_response_length" in shown
    assert "max_completion_length" not in shown
    assert "eos-mismatch" in shown.partition("Also possible")[2]


def test_a_normal_thing_is_called_normal_with_its_exception():
    shown = run("the", "loss", "is", "negative").stdout
    assert shown.startswith("NORMAL")
    assert "Worry if" in shown


def test_no_match_is_said_plainly():
    assert "Nothing in the catalogue matches" in run("qzxv").stdout
    assert json.loads(run("qzxv", "--json").stdout) == {"matches": []}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_standard_input_is_read_in_any_encoding(encoding):
    pasted = (TRACEBACK + "\x1b[31mOSError: No space left on device\x1b[0m\n").replace("\n", "\r\n")
    assert json.loads(run("-", "--json", stdin=pasted.encode(encoding)).stdout)["matches"][0]["id"] == "disk-full"


@pytest.mark.parametrize(
    ("arguments", "stdin", "advice"),
    [
        ([" "], None, "Say what you see"),
        (["-"], "", "Say what you see"),
        (["-"], "x" * (MAX_CHARACTERS + 1), "whyrl doctor"),
        (["crash", "--framework", "vrel"], None, "Did you mean `verl`"),
    ],
    ids=["blank", "empty-input", "too-long", "framework"],
)
def test_bad_input_says_how_to_fix_it(arguments, stdin, advice):
    with pytest.raises(InputError, match=advice):
        run(*arguments, stdin=stdin)
