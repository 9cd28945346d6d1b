"""`whyrl audit` shows what a model learns over training, and what an agent does."""

import sys
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from whyrl.cli.options import JsonFlag, TrustFlag, VerboseFlag
from whyrl.cli.output import console, plain, print_json, print_status
from whyrl.errors import InputError


def audit(
    run: Annotated[
        Path, Argument(metavar="RUN", help="Any trainer's run folder, or one file of rollouts.", readable=False)
    ],
    as_json: JsonFlag = False,
    verbose: VerboseFlag = False,
    html: Annotated[Path | None, Option(metavar="FILE", help="Write an offline HTML report with transcripts.")] = None,
    show: Annotated[
        str | None,
        Option(metavar="EPISODE", help="Print one transcript. Give STEP:LINE, a failure class or `solved`."),
    ] = None,
    write_sft: Annotated[
        Path | None, Option(metavar="FILE", help="Write the successful transcripts as data for `warm_start.data`.")
    ] = None,
    confirm: Annotated[
        bool, Option("--confirm", help="Run a whyrl run's reward functions on episodes without each learned pattern.")
    ] = False,
    reward: Annotated[
        list[str] | None,
        Option(metavar="FILE.py:NAME", help="Confirm with this function, in TRL's or verl's signature. Repeatable."),
    ] = None,
    trust_code: TrustFlag = False,
    intended: Annotated[
        list[str] | None,
        Option(metavar="COMPONENT", help="Count what this reward component teaches as intended. Repeatable."),
    ] = None,
) -> None:
    """Find what the rewards teach apart from correctness, and show what an agent does and how it fails.

    \b
    Examples:
      whyrl audit runs/math --confirm
      whyrl audit outputs/grpo --reward rewards.py:style_reward
      whyrl audit runs/search --html audit.html
      whyrl audit runs/search --show 12:3
      whyrl audit runs/search/evals/after/heldout.jsonl
      whyrl audit runs/swe --write-sft solved.jsonl
    """
    from whyrl.doctor.audit.analysis import audit_episodes, find_episode
    from whyrl.doctor.audit.confirmation import Rescorer, confirm_patterns
    from whyrl.doctor.audit.episodes import EpisodeReader
    from whyrl.doctor.audit.sft_export import export_sft_data
    from whyrl.doctor.mining.rollouts import FULL
    from whyrl.doctor.report.audit_terminal import show_audit, show_episode
    from whyrl.doctor.report.transcript import episode_to_json
    from whyrl.files.targets import require_writable, write_output

    if show is not None and (html or write_sft or verbose or intended):
        raise InputError("--show prints one whole transcript. Leave out --html, --write-sft, --intended and --verbose.")
    if show is not None and (confirm or reward or trust_code):
        raise InputError("--show runs no reward function. Leave out --confirm, --reward and --trust-code.")
    reader = EpisodeReader.at(run)
    if show is not None:
        episode = find_episode(reader, show)
        return print_json(episode_to_json(episode)) if as_json else show_episode(console(), episode)
    if html:
        require_writable(html, [run], "audit", "--html")
    if write_sft:
        require_writable(write_sft, [run], "sft", "--write-sft")
        if write_sft == html:
            raise InputError(f"--write-sft {write_sft}: that would replace another file. Name a new one.")

    rescorer = None
    with redirect_stdout(sys.stderr):  # What a reward function prints must not corrupt the JSON.
        if reward or confirm or trust_code:
            rescorer = Rescorer.of_functions(reward) if reward else Rescorer.of_run(reader.path, trust_code=trust_code)
        with console(stderr=True).status("Reading the episodes", spinner="line"):
            result = audit_episodes(reader, FULL, intended or ())
        if rescorer:
            result = confirm_patterns(result, reader, rescorer)
    try:
        if as_json:
            addresses = {outcome: [each.address for each in kept] for outcome, kept in result.examples.items()}
            print_json(plain(replace(result, examples={})) | {"examples": addresses})
        else:
            show_audit(console(), result, verbose=verbose)
    finally:  # `| head` may have closed standard output
        if html:
            from whyrl.doctor.report.page import render_audit

            write_output(html, render_audit(result))
        if write_sft:
            print_status(export_sft_data(reader, write_sft, is_evaluation=result.is_evaluation))
    return None
