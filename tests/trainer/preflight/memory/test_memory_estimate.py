import importlib.util
import json
import shlex
from pathlib import Path

import pytest
import tiny
from typer.testing import CliRunner

from whyrl.cli import app
from whyrl.errors import InputError
from whyrl.recipe.load import build_recipe, load_recipe, with_changes
from whyrl.trainer.models.loading import find_config
from whyrl.trainer.preflight import full_check
from whyrl.trainer.preflight.memory.estimate import estimate
from whyrl.trainer.preflight.memory.gpus import Gpu, Machine, find_gpu, known_gpus
from whyrl.trainer.preflight.memory.model_dims import dims_of, read_recipe_dims
from whyrl.trainer.preflight.memory.proposal import propose_layouts
from whyrl.trainer.preflight.memory.serving import flag_value, with_flag

H100 = find_gpu("h100")
LOCAL = ("sampler.engine=local", "vllm.colocate=false")
APART = ("vllm.colocate=false", "learner.offload=false")


@pytest.fixture
def memory_of(offline):
    def run(name, *overrides, gpu="h100", gpus=1):
        return estimate(*offline(name, *overrides), Machine(find_gpu(gpu), gpus))

    return run


def update_of(result):
    return result.cards[0].phases["update"]


@pytest.mark.parametrize(("size", "book"), [("14B", 28), ("30B-A3B", 62)])
def test_weights_match_published_sizes(memory_of, size, book):
    """The book gives the first in GiB, and the second in GB."""
    weights = update_of(memory_of("moe-1gpu", f"model.name=Qwen/Qwen3-{size}", "model.lora_rank=1"))["weights"]
    assert weights / (2**30 if size == "14B" else 1e9) == pytest.approx(book, rel=0.02)


def test_the_kv_cache_matches_a_published_size(memory_of):
    settings = ["model.name=Qwen/Qwen3-14B", 'vllm.args=["--gpu-memory-utilization", "0.85"]', *APART]
    assert memory_of("math-1gpu", *settings, gpus=2).cache_tokens == pytest.approx(245_000, rel=0.02)


def test_an_fp8_cache_holds_twice_as_much_and_key_heads_are_not_split(memory_of):
    def tokens(*args, gpus=4):
        result = memory_of("moe-8gpu", f"vllm.tensor_parallel={gpus}", f"vllm.args={json.dumps(args)}", gpus=8)
        return result.cache_tokens / result.cards[0].phases["sampling"]["cache"]

    assert tokens("--kv-cache-dtype=fp8") == pytest.approx(2 * tokens(), rel=1e-4)
    assert tokens(gpus=8) == pytest.approx(tokens(gpus=4), rel=1e-4) == pytest.approx(2 * tokens(gpus=2), rel=1e-4)


@pytest.mark.parametrize("case", ["fp32", "experts, LoRA, checkpointing"])
def test_the_estimate_is_close_to_what_a_step_allocates(tmp_path, case):
    spec = importlib.util.spec_from_file_location("memory", Path(__file__).parents[4] / "benchmarks/memory.py")
    spec.loader.exec_module(benchmark := importlib.util.module_from_spec(spec))
    architecture, sizes, changes = benchmark.CASES[case]
    shorter = {"prompt": 12, "rollout__max_tokens": 16, "train__micro_batch_tokens": 152}
    for measured, estimated in benchmark.compare(tmp_path, architecture, sizes, changes | shorter).values():
        assert 0.97 * measured < estimated < 1.4 * measured


@pytest.mark.parametrize("architecture", sorted(tiny.ARCHITECTURES | tiny.MIXTURES))
def test_dims_are_read_from_many_architectures(tiny_model, architecture):
    dims = dims_of(find_config(str(tiny_model(architecture)))[-1], architecture)
    is_mixture = architecture in tiny.MIXTURES or architecture == "phimoe"
    assert (dims.layers, dims.width, dims.heads) == (2, 32, 4)
    assert dims.top_k == 2 * is_mixture
    assert dims.expert in (16, 48) if is_mixture else dims.mlp >= 48
    assert dims.supports_packing == (architecture not in ("gemma2", "lfm2", "qwen3_next", "gpt_oss"))
    assert len(dims.windows) == (1 if architecture in ("lfm2", "qwen3_next") else 2)


def test_an_episode_is_never_split(memory_of):
    def activations(budget, length):
        settings = [f"train.micro_batch_tokens={budget}", f"rollout.max_tokens={length}"]
        return update_of(memory_of("math-1gpu", *settings))["activations"]

    assert activations(64, 8000) == activations(8512, 8000) > 4 * activations(64, 1000)


def test_sharding_divides_the_state_but_the_local_sampler_gathers_the_model(memory_of):
    result = memory_of("swe-8gpu", *LOCAL, "vllm.args=[]", "vllm.tensor_parallel=1", "learner.offload=false", gpus=8)
    weights, phases = 14.768e9, result.cards[0].phases
    assert [phases["update"][part] * 8 / weights for part in ("optimizer", "gradients", "reference")] == pytest.approx(
        [12, 4, 4], rel=1e-3
    )
    assert phases["sampling"]["weights"] + phases["sampling"]["sampler"] == pytest.approx(2 * weights, rel=1e-3)


def test_offload_moves_the_state_to_the_host(memory_of):
    kept, moved = (memory_of("math-1gpu", f"learner.offload={value}") for value in ("false", "true"))
    assert moved.host["offload"] == update_of(kept)["optimizer"]
    assert "optimizer" not in update_of(moved) and update_of(moved)["gradients"] == update_of(kept)["gradients"]


def test_only_models_that_are_loaded_here_count(memory_of):
    assert update_of(memory_of("distill-1gpu"))["teacher"] == pytest.approx(29.5e9, rel=0.01)
    assert "teacher" not in update_of(memory_of("distill-1gpu", "teacher.url=http://127.0.0.1:1", "teacher.kl=top-k"))
    assert update_of(memory_of("math-1gpu", "verifier.name=Qwen/Qwen3-4B"))["verifier"] == pytest.approx(
        8.04e9, rel=0.01
    )


def test_a_reward_model_counts_even_if_it_is_an_encoder(offline, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')  # BERT-base has 109.5 million weights.
    recipe, _ = offline("math-1gpu")
    recipe = with_changes(recipe, {"reward.auxiliary": ["reward-model"], "reward_model.name": str(tmp_path)})
    memory = estimate(recipe, read_recipe_dims(recipe), Machine(H100, 1))
    assert update_of(memory)["reward_model"] == pytest.approx(2 * 109.5e6, rel=0.01)


def test_a_sampler_that_overlaps_needs_its_cache_during_the_update(memory_of):
    assert "cache" not in update_of(memory_of("search-1gpu", *LOCAL))
    assert {"cache", "sampler"} <= update_of(memory_of("search-1gpu", *LOCAL, "sampler.max_staleness=1")).keys()
    apart = memory_of("search-1gpu", *LOCAL, "sampler.max_staleness=1", "sampler.device=cuda:1", gpus=2)
    assert [gpu.role for gpu in apart.cards] == ["trainer", "sampler"]
    assert "cache" not in update_of(apart)


def test_a_gpu_without_bf16_holds_fp32(memory_of):
    on_t4, on_h100 = (update_of(memory_of("search-1gpu", gpu=gpu))["weights"] for gpu in ("t4", "h100"))
    assert on_t4 == 2 * on_h100


@pytest.mark.parametrize(
    ("gpus", "args", "stops"),
    [
        (8, "--quantization=fp8_per_block", [True]),
        (4, "-q fp8_per_block", [True]),
        (2, "--quantization fp8_per_block", []),
        (8, "--quantization fp8", [False]),
        (8, "--quantization fp8_per_tensor", []),
        (8, "--quantization fp8_per_block --enable-expert-parallel", []),
    ],
)
def test_fp8_blocks_must_divide_each_shard(memory_of, gpus, args, stops):
    result = memory_of("moe-8gpu", f"vllm.tensor_parallel={gpus}", f"vllm.args={json.dumps(args.split())}", gpus=8)
    assert [(c.id, c.stops) for c in result.walls] == [("fp8-block-size", each) for each in stops]
    assert all(f"768 is {768 // gpus} " in c.evidence for c in result.walls)


@pytest.mark.parametrize(
    ("name", "overrides", "gpu", "gpus", "evidence"),
    [
        ("swe-8gpu", ["vllm.tensor_parallel=5"], "h100", 8, "8 key heads"),
        ("math-8gpu", ["vllm.tensor_parallel=3"], "h100", 8, "32 attention heads"),
        ("math-8gpu", [], "h100", 4, "needs 8 GPUs"),
        ("math-8gpu", ["vllm.colocate=false"], "h100", 8, "needs 9 GPUs"),
        ("math-1gpu", ["learner.fp8=true"], "a100", 1, "8.9"),
        ("math-1gpu", ["model.precision=bf16"], "v100", 1, "8.0"),
    ],
)
def test_layouts_that_cannot_start(memory_of, name, overrides, gpu, gpus, evidence):
    result = memory_of(name, *overrides, gpu=gpu, gpus=gpus)
    assert (result.verdict, result.cannot_start) == ("does-not-fit", True)
    assert [c.id for c in result.walls if evidence in c.evidence] == ["device-layout"]


@pytest.mark.parametrize(
    ("name", "overrides", "gpu", "gpus"),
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
def test_a_proposal_loads_fits_and_states_its_caveats(offline, name, overrides, gpu, gpus):
    (recipe, models), machine = offline(name, *overrides), Machine(find_gpu(gpu), gpus)
    assert estimate(recipe, models, machine).verdict != "fits"
    layouts = propose_layouts(recipe, models, machine)
    assert layouts
    harmless = ("parallel.", "vllm.", "sampler.device", "learner.offload", "rollout.concurrency", "train.micro_batch")
    for layout in layouts:
        result = estimate(*offline(name, *overrides, *layout.set), machine)
        assert (result.verdict, result.walls, result.cards[0].peak <= layout.peak) == (layout.verdict, [], True)
        is_harmless = all(each.startswith((*harmless, "model.gradient_checkpointing")) for each in layout.set)
        assert is_harmless == (not layout.notes)


def test_the_least_change_comes_first(offline):
    def first(*overrides, gpu="h100", gpus=1, host=None):
        return propose_layouts(*offline("math-1gpu", *LOCAL, *overrides), Machine(find_gpu(gpu), gpus, host))[0].set

    unsaved = ["model.gradient_checkpointing=false", "rollout.concurrency=8"]
    assert first(*unsaved) == ["train.micro_batch_tokens=4096"]
    assert "model.gradient_checkpointing=true" in first(*unsaved, "rollout.max_tokens=16000", "rollout.concurrency=1")
    assert first("learner.offload=false", "rollout.concurrency=64", gpus=2) == ["parallel.devices=2"]
    assert "learner.offload=true" in first("learner.offload=false", gpu="l40s")
    assert "model.lora_rank=32" in first("learner.offload=false", gpu="l40s", host=32 * 2**30)


def test_nothing_is_proposed_for_what_fits_or_never_could(offline):
    assert propose_layouts(*offline("math-1gpu"), Machine(H100, 1)) == []
    assert propose_layouts(*offline("moe-1gpu"), Machine(find_gpu("rtx-4090"), 1)) == []


def test_vllm_flags_are_read_in_each_spelling():
    name, args = "--gpu-memory-utilization", ["--gpu_memory_utilization", "0.5", "--x", "--gpu-memory-utilization=0.6"]
    assert (flag_value(args, name), flag_value(args, "--x"), flag_value(args, "--y")) == ("0.6", "", None)
    assert with_flag(args, name, "0.3") == ["--x", f"{name}=0.3"]


def test_a_gpu_is_found_by_any_of_its_names():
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
    fixed = check(*command, *pasted, "--json")
    assert (fixed.exit_code, json.loads(fixed.stdout)["findings"]) == (0, [])


@pytest.mark.parametrize("flags", [["--gpus", "2"], ["--gpu", "h100", "--limit", "4"], ["--gpu", "h101"]])
def test_conflicting_or_unknown_flags_are_refused(flags):
    assert isinstance(check("quickstart", *flags).exception, InputError)


@pytest.mark.parametrize("change", [{"num_hidden_layers": 5000}, {"hidden_size": -1}, {"model_type": "nonsense"}])
def test_an_unbuildable_config_is_refused(qwen, tmp_path, change):
    (tmp_path / "config.json").write_text(json.dumps(json.loads((qwen("4B") / "config.json").read_text()) | change))
    with pytest.raises(InputError, match=tmp_path.name):
        read_recipe_dims(build_recipe(tiny.tables(tmp_path), "test"))


@pytest.mark.parametrize(("memory", "loads"), [(2**35, True), (10_000, False)])
def test_a_plain_check_estimates_for_the_gpu_that_it_finds(tiny_model, tmp_path, monkeypatch, memory, loads):
    monkeypatch.setattr(full_check, "this_machine", lambda: Machine(Gpu("gpu", memory, 9.0), 1, 2**35))
    messages = []
    recipe = load_recipe(tiny.write_recipe(tmp_path, tiny_model(), model__device="auto"))
    result = full_check.check(recipe, prompts=2, progress=messages.append)
    assert messages[1].startswith("Memory is estimated")
    assert ("Loading the weights" in messages, bool(result.seams), result.memory.verdict == "fits") == (loads,) * 3
    assert result.memory.lengths.prompt < 20
    assert ("out-of-memory" in [finding.id for finding in result.findings]) != loads


def test_a_sharded_recipe_is_checked_on_its_ranks(tiny_model, tmp_path):
    """Its model may not fit one GPU."""
    changes = {"parallel__devices": 2, "teacher__name": str(tiny_model()), "rollout__max_tokens": 3}
    changes |= {"warm_start__data": "train.jsonl", "warm_start__steps": 1, "warm_start__batch_size": 2}
    result = full_check.check(load_recipe(tiny.write_recipe(tmp_path, tiny_model(), **changes)), prompts=2)
    assert result.seams.keys() >= {"sync", "checkpoint"}
    assert all(result.seams.values())
    assert abs(result.teacher.kl.mean) < 1
