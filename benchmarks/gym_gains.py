"""Train SmolLM2-135M-Instruct on three of reasoning-gym's tasks, with three seeds each, and compare before and after.

    python benchmarks/gym_gains.py OUT [TASK...]

Each run's weights are deleted once it is scored. Finished runs in OUT are reused.
"""

import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from statistics import fmean, mode

import whyrl
from whyrl.envs.problems import load_problems
from whyrl.envs.reasoning_gym.grader import GymGrader

RECIPE = Path(__file__).parents[1] / "examples/reasoning-gym/recipe.toml"
TASKS = {
    "needle_haystack": "min_num_statements=2,max_num_statements=3",
    "word_sequence_reversal": "min_words=2,max_words=2",
    "number_format": "max_num_candidates=2,min_n=1,max_n=99",
}
TEMPLATES = {"word_sequence_reversal": "reversed_lists.jinja"}  # The other tasks take the recipe's.
COPIED = {  # A trivial rule copies these words of the question: the first candidate, or the list as it is given.
    "needle_haystack": slice(1),
    "word_sequence_reversal": slice(-2, None),
    "number_format": slice(-2, -1),
}
SEEDS, HELD_OUT = (0, 1, 2), 200


def baseline(held_out: str, reply: Callable[[str], str]) -> float:
    """Return the held-out score of a rule that turns a question into a reply."""
    problems = load_problems(held_out, split="test")
    rows = {name: [each.columns[name] for each in problems] for name in problems[0].columns}
    scores = GymGrader()(rows | {"completions": [reply(each.prompt) for each in problems]}, [None] * len(problems), {})
    return fmean(score.value or 0.0 for score in scores)


def main(out: Path, names: list[str]) -> None:
    for name in names:
        train = f"reasoning-gym:{name}:{TASKS[name]}"
        held_out, runs = f"{train},size={HELD_OUT}", [out / name / f"seed-{seed}" for seed in SEEDS]
        for seed, folder in zip(SEEDS, runs, strict=True):
            if not (folder / "evals/after").exists():
                settings = [f"seed={seed}", f"task.train={train}", f"task.eval={held_out}"]
                if name in TEMPLATES:
                    settings.append(f"model.chat_template={RECIPE.with_name(TEMPLATES[name])}")
                whyrl.train(RECIPE, folder, overrides=settings, resume=True)
                for weights in ("checkpoints", "model"):
                    shutil.rmtree(folder / weights)
        answer = mode(each.columns["answer"] for each in load_problems(train))
        commonest = baseline(held_out, lambda _, answer=answer: answer)
        copied = baseline(held_out, lambda question, words=COPIED[name]: " ".join(question.split()[words]))
        print(f"{name}: always {answer!r} scores {commonest:.3f}, and copying {copied:.3f}", flush=True)
        subprocess.run([sys.executable, "-m", "whyrl", "compare", ",".join(map(str, runs))], check=False)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:] or list(TASKS))
