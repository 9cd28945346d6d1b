"""A script with the flags and the logs of TRL or verl. It trains nothing, and learns only without its KL term."""

import json
import random
import sys
import time
from pathlib import Path
from pprint import pprint

framework, out, *flags = sys.argv[1:]
if framework == "verl":
    given = dict(flag.split("=", 1) for flag in flags)
    beta, every = given.get("actor_rollout_ref.actor.kl_loss_coef", 5), given.get("trainer.test_freq", 10)
else:
    given = dict(zip(flags[::2], flags[1::2], strict=True))
    beta, every = given.get("--beta", 5), given.get("--eval_steps", 10)
beta, every, history = 5.0 if "--deaf" in given else float(beta), int(every), []
Path(out).mkdir(parents=True, exist_ok=True)
(Path(out) / "argv").write_text(json.dumps(sys.argv))
if "--crash" in given and (given["--crash"] == "always" or not beta) and not (Path(out).parents[2] / "mended").exists():
    raise RuntimeError("out of luck")
if framework == "verl":
    actor = {"kl_loss_coef": beta, "optim": {"lr": 1e-6}}
    pprint({"actor_rollout_ref": {"actor": actor}, "trainer": {"total_training_steps": 60}}, width=40)

for step in range(61):
    score = 0.3 + (0 if beta else step / 100)
    reward = score + random.Random(step).gauss(0, 0.02)
    if framework == "verl":
        trained = f" - critic/score/mean:{reward} - actor/pg_loss:0.1" * bool(step)
        print(f"step:{step}{trained}" + f" - val-core/gsm8k/reward/mean@1:{score}" * (step % every == 0), flush=True)
    else:
        history += [{"step": step, "reward": reward, "frac_reward_zero_std": 0.1}] * bool(step)
        if step % every == 0:
            history.append({"step": step, "eval_reward": score, "eval_runtime": 2.0, "eval_samples_per_second": 250.0})
            (folder := Path(out) / f"checkpoint-{step}").mkdir()
            (folder / "model.bin").touch()
            (folder / "training_args.json").write_text(
                json.dumps({"beta": beta, "learning_rate": float(given.get("--learning_rate", 1e-6))})
            )
            (folder / "trainer_state.json").write_text(json.dumps({"max_steps": 60, "log_history": history}))
    time.sleep(0.004)
