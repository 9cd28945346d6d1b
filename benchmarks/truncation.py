"""Measure the gap between the sampler's log-probs and the trainer's under top-p, for three ways of scoring a sample.

python benchmarks/truncation.py [MODEL]
"""

import sys
from dataclasses import replace

from whyrl.envs import Problem
from whyrl.trainer.inference.local import LocalSampler
from whyrl.trainer.inference.sampler import Request
from whyrl.trainer.learner.batch import Batch
from whyrl.trainer.models.loading import find_model
from whyrl.trainer.models.policy import load_policy
from whyrl.trainer.models.truncation import Truncation
from whyrl.trainer.preflight.consistency import by_episode
from whyrl.trainer.rollout.chat import Chat
from whyrl.trainer.rollout.episode import Episode, Segment

QUESTIONS = ["Why is the sky blue?", "What is 17 times 23?", "Write a line about rain.", "How do I sort a list?"]
SAMPLES, TOKENS = 4, 32


def batch_of(segments: list[Segment]) -> Batch:
    return Batch.of([Episode(Problem("", "", None), 0, [segment]) for segment in segments], 1.0, 2048)


def main(name: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    source = find_model(name)
    chat = Chat.of(source)
    for precision in ("fp32", "bf16"):
        policy = load_policy(source, "auto", precision)
        for cut in (Truncation(), Truncation(0.8)):
            prompts = [chat.prompt_ids(question) for question in QUESTIONS for _ in range(SAMPLES)]
            requests = [Request(prompt, seed, truncation=cut) for seed, prompt in enumerate(prompts)]
            completions = LocalSampler(policy, chat.stop_ids).sample(requests, TOKENS, 1.0)
            sampled = [Segment.from_completion(p, each, 0) for p, each in zip(prompts, completions, strict=True)]
            ways = {"whole vocabulary": [replace(each, truncations=[]) for each in sampled]}
            if cut.is_active:
                ways["top-p again"] = [replace(each, truncations=[cut] * len(each.logprobs)) for each in sampled]
                ways["sampler's count"] = sampled
            for way, segments in ways.items():
                gap = (batch := batch_of(segments)).sampler_gap(policy)
                mean = by_episode(batch, gap.log_ratio.abs())
                print(f"{precision} top-p {cut.top_p} {way}: {mean.mean:.2g} ({mean.low:.2g} to {mean.high:.2g})")


if __name__ == "__main__":
    main(*sys.argv[1:])
