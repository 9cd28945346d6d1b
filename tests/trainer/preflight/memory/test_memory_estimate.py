import importlib.util
import json
import shlex
from pathlib import Path

import pytest
import tiny
from typer.testing import CliRunner

from whyrl.cli import app
from whyrl.errors import InputError
from whyrl.recipe.load import build_recipe, load_recipe
from whyrl.trainer.models.loading import find_config
from whyrl.trainer.preflight import full_check
from whyrl.trainer.preflight.memory.estimate import estimate
from whyrl.trainer.preflight.memory.gpus import Gpu, Machine, find_gpu, known_gpus
from whyrl.trainer.preflight.memory.model_dims import models_of, shape_of
from whyrl.trainer.preflight.memory.proposal import propose
from whyrl.trainer.preflight.memory.serving import flag, with_flag

H100 = find_gpu("h100")
LOCAL = ("sampler.engine=local", "vllm.colocate=false")
APART = ("vllm.colocate=false", "learner.offload=false")


@pytest.fixture
def on(offline):
    def run(name, *overrides, card="h100", cards=1):
        return estimate(*offline(name, *overrides), Machine(find_gpu(card), cards))

    return run


def update_of(result):
    return result.cards[0].phases["update"]


@pytest.mark.parametrize(("size", "book"), [("14B", 28), ("30B-A3B", 62)])
def test_the_books_weights(on, size, book):
    """It gives the first in GiB, and the second in GB."""
    weights = update_of(on("moe-1gpu", f"model.name=Qwen/Qwen3-{size}", "model.lora_rank=1"))["weights"]
    assert weights / (2**30 if size == "14B" else 1e9) == pytest.approx(book, rel=0.02)


def test_the_books_cache(on):
    settings = ["model.name=Qwen/Qwen3-14B", 'vllm.args=["--gpu-memory-utilization", "0.85"]', *APART]
    assert on("math-1gpu", *settings, cards=2).cache_tokens == pytest.approx(245_000, rel=0.02)


def test_an_fp8_cache_holds_twice_as_much_and_key_heads_are_not_split(on):
    def tokens(*args, cards=4):
        result = on("moe-8gpu", f"vllm.tensor_parallel={cards}", f"vllm.args={json.dumps(args)}", cards=8)
        return result.cache_tokens / result.cards[0].phases["sampling"]["cache"]

    assert tokens("--kv-cache-dtype=fp8") == pytest.approx(2 * tokens(), rel=1e-4)
    assert tokens(cards=8) == pytest.approx(tokens(cards=4), rel=1e-4) == pytest.approx(2 * tokens(cards=2), rel=1e-4)


@pytest.mark.parametrize("case", ["fp32", "experts, LoRA, checkpointing"])
def test_against_the_bytes_that_a_step_allocates(tmp_path, case):
    spec = importlib.util.spec_from_file_location("memory", Path(__file__).parents[4] / "benchmarks/memory.py")
    spec.loader.exec_module(benchmark := importlib.util.module_from_spec(spec))
    architecture, sizes, changes = benchmark.CASES[case]
    shorter = {"prompt": 12, "rollout__max_tokens": 16, "train__micro_batch_tokens": 152}
    for measured, estimated in benchmark.compare(tmp_path, architecture, sizes, changes | shorter).values():
        assert 0.97 * measured < estimated < 1.4 * measured


@pytest.mark.parametrize("architecture", sorted(tiny.ARCHITECTURES | tiny.MIXTURES))
def test_shapes_of_many_architectures(tiny_model, architecture):
    shape = shape_of(find_config(str(tiny_model(architecture)))[-1], architecture)
    is_mixture = architecture in tiny.MIXTURES or architecture == "phimoe"
    assert (shape.layers, shape.width, shape.heads) == (2, 32, 4)
    assert shape.top_k == 2 * is_mixture
    assert shape.expert in (16, 48) if is_mixture else shape.mlp >= 48
    assert shape.packs == (architecture not in ("gemma2", "lfm2", "qwen3_next", "gpt_oss"))
    assert len(shape.windows) == (1 if architecture in ("lfm2", "qwen3_next") else 2)


def test_an_episode_is_never_split(on):
    def activations(budget, length):
        settings = [f"train.micro_batch_tokens={budget}", f"rollout.max_tokens={length}"]
        return update_of(on("math-1gpu", *settings))["activations"]

    assert activations(64, 8000) == activations(8512, 8000) > 4 * activations(64, 1000)


def test_sharding_divides_the_state_but_the_local_sampler_gathers_the_model(on):
    result = on("swe-8gpu", *LOCAL, "vllm.args=[]", "vllm.tensor_parallel=1", cards=8)
    weights, phases = 14.768e9, result.cards[0].phases
    assert [phases["update"][part] * 8 / weights for part in ("optimizer", "gradients", "reference")] == pytest.approx(
        [12, 4, 4], rel=1e-3
    )
    assert phases["sampling"]["weights"] + phases["sampling"]["sampler"] == pytest.approx(2 * weights, rel=1e-3)


def test_offload_moves_the_state_to_the_host(on):
    kept, moved = (on("math-1gpu", f"learner.offload={value}") for value in ("false", "true"))
    assert moved.host["offload"] == update_of(kept)["optimizer"] + update_of(kept)["gradients"]
    assert not {"optimizer", "gradients"} & update_of(moved).keys()


def test_only_models_that_are_loaded_here_count(on):
    assert update_of(on("distill-1gpu"))["teacher"] == pytest.approx(29.5e9, rel=0.01)
    assert "teacher" not in update_of(on("distill-1gpu", "teacher.url=http://127.0.0.1:1", "teacher.kl=top-k"))
    assert update_of(on("math-1gpu", "verifier.name=Qwen/Qwen3-4B"))["verifier"] == pytest.approx(8.04e9, rel=0.01)


def test_a_sampler_that_overlaps_needs_its_cache_during_the_update(on):
    assert "cache" not in update_of(on("search-1gpu", *LOCAL))
    assert {"cache", "sampler"} <= update_of(on("search-1gpu", *LOCAL, "sampler.max_staleness=1")).keys()
    apart = on("search-1gpu", *LOCAL, "sampler.max_staleness=1", "sampler.device=cuda:1", cards=2)
    assert [card.role for card in apart.cards] == ["trainer", "sampler"]
    assert "cache" not in update_of(apart)


def test_a_card_without_bf16_holds_fp32(on):
    assert update_of(on("search-1gpu", card="t4"))["weights"] == 2 * update_of(on("search-1gpu"))["weights"]


@pytest.mark.parametrize(
    ("cards", "args", "stops"),
    [
        (8, "--quantization=fp8_per_block", [True]),
        (4, "-q fp8_per_block", [True]),
        (2, "--quantization fp8_per_block", []),
        (8, "--quantization fp8", [False]),
        (8, "--quantization fp8_per_tensor", []),
        (8, "--quantization fp8_per_block --enable-expert-parallel", []),
    ],
)
def test_the_fp8_wall(on, cards, args, stops):
    result = on("moe-8gpu", f"vllm.tensor_parallel={cards}", f"vllm.args={json.dumps(args.split())}", cards=8)
    assert [(wall.id, wall.stops) for wall in result.walls] == [("fp8-block-size", each) for each in stops]
    assert all(f"768 is {768 // cards} " in wall.evidence for wall in result.walls)


@pytest.mark.parametrize(
    ("name", "overrides", "card", "cards", "says"),
    [
        ("swe-8gpu", ["vllm.tensor_parallel=5"], "h100", 8, "8 key heads"),
        ("math-8gpu", ["vllm.tensor_parallel=3"], "h100", 8, "32 attention heads"),
        ("math-8gpu", [], "h100", 4, "needs 8 cards"),
        ("math-8gpu", ["vllm.colocate=false"], "h100", 8, "needs 9 cards"),
        ("math-1gpu", ["learner.fp8=true"], "a100", 1, "8.9"),
        ("math-1gpu", ["model.precision=bf16"], "v100", 1, "8.0"),
    ],
)
def test_layouts_that_cannot_start(on, name, overrides, card, cards, says):
    result = on(name, *overrides, card=card, cards=cards)
    assert (result.verdict, result.cannot_start) == ("does-not-fit", True)
    assert [wall.id for wall in result.walls if says in wall.evidence] == ["device-layout"]


@pytest.mark.parametrize(
    ("name", "overrides", "card", "cards"),
    [
        ("swe-1gpu", [], "a100-40gb", 1),
        ("math-1gpu", [*LOCAL, "learner.offload=false"], "rtx-4090", 1),
        ("math-1gpu", ["learner.offload=false"], "h100", 4),
        ("math-8gpu", ["vllm.colocate=false", "sampler.max_staleness=1", "vllm.transfer=nccl"], "h100", 8),
        ("math-8gpu", ["vllm.tensor_parallel=3", "learner.fp8=true"], "a100", 2),
        ("search-1gpu", [*LOCAL, "sampler.device=cuda:1"], "l4", 1),
        ("moe-8gpu", ['vllm.args=["-q", "fp8_per_block"]'], "h100", 8),
        ("swe-8gpu", [], "l40s", 8),
        ("distill-8gpu", [], "h200", 4),
    ],
)
def test_a_proposal_loads_and_fits_and_owns_up_to_what_it_changes(offline, name, overrides, card, cards):
    (recipe, models), machine = offline(name, *overrides), Machine(find_gpu(card), cards)
    assert estimate(recipe, models, machine).verdict != "fits"
    layouts = propose(recipe, models, machine)
    assert layouts
    harmless = ("parallel.", "vllm.", "sampler.device", "learner.offload", "rollout.concurrency", "train.micro_batch")
    for layout in layouts:
        result = estimate(*offline(name, *overrides, *layout.set), machine)
        assert (result.verdict, result.walls, result.cards[0].peak <= layout.peak) == (layout.verdict, [], True)
        is_harmless = all(each.startswith((*harmless, "model.gradient_checkpointing")) for each in layout.set)
        assert is_harmless == (not layout.notes)


def test_the_least_change_comes_first(offline):
    def first(*overrides, card="h100", cards=1, host=None):
        return propose(*offline("math-1gpu", *LOCAL, *overrides), Machine(find_gpu(card), cards, host))[0].set

    unsaved = ["model.gradient_checkpointing=false", "rollout.concurrency=8"]
    assert first(*unsaved) == ["train.micro_batch_tokens=4096"]
    assert "model.gradient_checkpointing=true" in first(*unsaved, "rollout.max_tokens=16000", "rollout.concurrency=1")
    assert first("learner.offload=false", "rollout.concurrency=64", cards=2) == ["parallel.devices=2"]
    assert "learner.offload=true" in first("learner.offload=false", card="rtx-4090")
    assert "model.lora_rank=32" in first("learner.offload=false", card="rtx-4090", host=32 * 2**30)


def test_nothing_is_proposed_for_what_fits_or_never_could(offline):
    assert propose(*offline("math-1gpu"), Machine(H100, 1)) == []
    assert propose(*offline("moe-1gpu"), Machine(find_gpu("rtx-4090"), 1)) == []


def test_vllms_flags_in_each_spelling():
    name, args = "--gpu-memory-utilization", ["--gpu_memory_utilization", "0.5", "--x", "--gpu-memory-utilization=0.6"]
    assert (flag(args, name), flag(args, "--x"), flag(args, "--y")) == ("0.6", "", None)
    assert with_flag(args, name, "0.3") == ["--x", f"{name}=0.3"]


def test_cards_by_any_of_their_names():
    assert all(find_gpu(name) == gpu for name, gpu in known_gpus().items())
    spellings = {"NVIDIA H100 80GB HBM3": "h100", "NVIDIA A100-SXM4-40GB": "a100-40gb", "A100": "a100-80gb"}
    spellings |= {"4090": "rtx-4090", "NVIDIA RTX 6000 Ada Generation": "rtx-6000-ada", "L4-24GB": "l4"}
    assert {spelt: find_gpu(spelt).name for spelt in spellings} == spellings
    assert find_gpu("48GB") == find_gpu("48") == Gpu("48 GB", 48 * 2**30)
    for wrong in ("h101", "0", "-8", "nan", "", "1e9", "h100-40gb"):
        with pytest.raises(InputError, match="Give a size"):
            find_gpu(wrong)


def check(*arguments):
    return CliRunner().invoke(app, ["check", *map(str, arguments)])


def test_the_command_needs_only_a_config_and_its_advice_can_be_pasted(qwen):
    command = ["swe-1gpu", "--set", f"model.name={qwen('14B')}", "--set", "learner.offload=false", "--gpu", "h100"]
    shown, result = check(*command), check(*command, "--json")
    assert (shown.exit_code, result.exit_code) == (1, 1)
    assert all(text in shown.stdout for text in ("FIX-FIRST", "Does not fit", "activations", "never been compared"))
    report = json.loads(result.stdout)
    assert (report["verdict"], report["memory"]["verdict"]) == ("fix-first", "does-not-fit")
    (finding,) = report["findings"]
    pasted = shlex.split(finding["causes"][0]["fix"].split("`")[1])
    assert (finding["id"], pasted[1::2]) == ("out-of-memory", report["layouts"][0]["set"])
    mended = check(*command, *pasted, "--json")
    assert (mended.exit_code, json.loads(mended.stdout)["findings"]) == (0, [])


@pytest.mark.parametrize("flags", [["--gpus", "2"], ["--gpu", "h100", "--limit", "4"], ["--gpu", "h101"]])
def test_flags_that_make_no_sense(flags):
    assert isinstance(check("quickstart", *flags).exception, InputError)


@pytest.mark.parametrize("change", [{"num_hidden_layers": 5000}, {"hidden_size": -1}, {"model_type": "nonsense"}])
def test_a_config_from_which_no_model_can_be_built(qwen, tmp_path, change):
    (tmp_path / "config.json").write_text(json.dumps(json.loads((qwen("4B") / "config.json").read_text()) | change))
    with pytest.raises(InputError, match=tmp_path.name):
        models_of(build_recipe(tiny.tables(tmp_path), "test"))


@pytest.mark.parametrize(("memory", "loads"), [(2**35, True), (10_000, False)])
def test_a_plain_check_estimates_for_the_card_that_it_finds(tiny_model, tmp_path, monkeypatch, memory, loads):
    monkeypatch.setattr(full_check, "this_machine", lambda: Machine(Gpu("card", memory, 9.0), 1, 2**35))
    told = []
    recipe = load_recipe(tiny.write_recipe(tmp_path, tiny_model(), model__device="auto"))
    result = full_check.check(recipe, prompts=2, progress=told.append)
    assert told[1].startswith("Memory is estimated")
    assert ("Loading the weights" in told, bool(result.seams), result.memory.verdict == "fits") == (loads,) * 3
    assert result.memory.lengths.prompt < 20
    assert ("out-of-memory" in [finding.id for finding in result.findings]) != loads


def test_a_sharded_recipe_is_checked_on_its_ranks(tiny_model, tmp_path):
    """Its model may not fit one card."""
    changes = {"parallel__devices": 2, "teacher__name": str(tiny_model()), "rollout__max_tokens": 3}
    changes |= {"warm_start__data": "train.jsonl", "warm_start__steps": 1, "warm_start__batch_size": 2}
    result = full_check.check(load_recipe(tiny.write_recipe(tmp_path, tiny_model(), **changes)), prompts=2)
    assert result.seams.keys() >= {"sync", "checkpoint"}
    assert all(result.seams.values())
    assert abs(result.teacher.kl.mean) < 1
