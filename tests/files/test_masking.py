"""Every secret here is made up, and assembled at run time so that no scanner takes it for a real one."""

import json

import pytest

from whyrl.files.masking import mask, masked, remember

KEY = "q7Zr" + "4mVx" * 3
WORD = "sword" + "fish"


@pytest.mark.parametrize("secret", [KEY, WORD])
@pytest.mark.parametrize(
    "text",
    [
        "http://me:%s@10.0.0.2:8000/retrieve",
        "redis://:%s@cache:6379/0",
        "postgres://me@corp:%s@db/x, then http://other:8000/a",
        "401 for url 'https://host/v1?q=cats&api_key=%s&n=3'",
        "https://host/v1?token=%s",
        "https://host/v1?key=%s",
        "https://bucket/file?X-Amz-Signature=%s&X-Amz-Date=2026",
        "https://hooks.slack.com/services/%s",
        "vllm serve m --api-key %s --port 8000",
        "vllm serve m --api-key=%s --port 8000",
        "hf download --token %s",
        'wandb.login(key="%s")',
        'get(url, auth=("bob", "%s"))',
        "docker login -u bob -p %s registry",
        "['--api-key', '%s', '--quantization', 'fp8']",
        'args = [\n    "--api_key",\n    "%s",\n]',
        "non-default args: {'api_key': ['%s'], 'model': 'm'}",
        "Authorization: Bearer %s",
        "headers={'authorization': 'Basic %s'}",
        "[(b'Authorization', b'Bearer %s')]",
        "{'X-Api-Key': '%s'}",
        '{\\"password\\": \\"%s\\"}',
        'client = OpenAI(api_key="%s")',
        "os.environ['HF_TOKEN'] = '%s'",
        "export WANDB_API_KEY=%s",
        "AWS_SECRET_ACCESS_KEY=%s python train.py",
        "+trainer.judge.apiKey=%s",
        "Server=db;Password=%s;Database=x",
        "judge:\n  password: %s\n  port: 1",
        "\x1b[36mhub_token=%s\x1b[0m",
        "curl -s -u me:%s https://host",
    ],
)
def test_a_secret_is_recognised_by_its_context(text, secret):
    assert mask(text % secret) == text % "***" == mask(text % "***")


@pytest.mark.parametrize(
    "text",
    ["token=%s", "JUDGE_TOKEN: %s is bad", "SERPER_KEY=%s", "sent Bearer %s.", "https://%s@github.com/a/b.git"],
)
def test_under_an_ambiguous_name_only_a_random_value_is_a_secret(text):
    assert KEY not in mask(text % KEY)
    assert mask(text % "cat") == text % "cat"


@pytest.mark.parametrize("password", ["p@ss/w0rd#1", "a:b?c", "12ab", "it's"])
def test_a_password_need_not_be_escaped(password):
    assert mask(f"at http://me:{password}@host/x now") == "at http://me:***@host/x now"


@pytest.mark.parametrize(
    "token",
    [
        *(prefix + KEY * 2 for prefix in ("hf_", "sk-", "sk-ant-api03-", "ghp_", "github_pat_", "xoxb-", "AIza")),
        "AKIA" + "Q7ZR" * 4,
        ".".join(["eyJ" + KEY, KEY, KEY]),
        "-----BEGIN RSA " + "PRIVATE KEY-----\n" + KEY * 4 + "\n" + KEY * 2,
    ],
)
def test_a_token_is_recognised_by_its_format(token):
    assert mask(f"Invalid credentials ({token}).") == "Invalid credentials (***)."


@pytest.mark.parametrize(
    "text",
    [
        "max_tokens=512 eos_token='<|im_end|>' pad_token=endoftext12345 eos_token_id=2 --max-tokens 512",
        "perf/time_per_token: 0.00123456, ms_token=1.5e-05, loss_type=token, token: 151643",
        "hub_token=<HUB_TOKEN>, push_to_hub_token=None, api_key=EMPTY, api_key_env='JUDGE_KEY', token=True",
        "commit 9d19e63f0a1b2c3d4e5f60718293a4b5c6d7e8f9, data_hash=7190a0ff3875aaba",
        "Each password: 4 digits. So password = 10^4 = 10000, and password=26*26*10.",
        "The secret: add 3 to both sides. The secret = 42. The key: 12345678abc. The number of passwords: 456976",
        "so the password = 456976000",
        "OpenAI(api_key=os.environ['KEY'], token=token, password=args.password, secret=get_secret())",
        "f'Bearer {key}', --api-key $KEY, password=${PASSWORD}, if password == 'x':",
        "sorted(rows, key=lambda row: row.key), prompt_key=question_v2_text, reward_fn_key: data_source",
        "http://localhost:8000/v1?q=me@example.com ssh://git@github.com/a/b http://[::1]:80/@me",
        "Unexpected token: identifier",
        "task-1234567890123456789012 risk-adjusted-return-of-the-portfolio hf_hub_download sk-learn",
        "Set --api-key, or `--password`. The bearer of bad news.",
    ],
)
def test_ordinary_text_stays_whole(text):
    assert mask(text) == text


def test_a_secret_variable_is_masked_wherever_its_value_is(monkeypatch, tmp_path):
    ordinary = {
        "TOKENIZERS_PARALLELISM": "false",
        "MAX_TOKENS": "1000000",
        "DB_PASSWORD": "password",
        "PIN_SECRET": "12",
    }
    for name, value in {"JUDGE_KEY": KEY, "HTTPS_PROXY": f"http://me:{WORD}@proxy", **ordinary}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("TLS_PRIVATE_KEY", str(tmp_path))
    rest = f"{' '.join(ordinary.values())} {tmp_path}"
    assert mask(f"{KEY} and {WORD} are wrong; {rest}") == f"*** and *** are wrong; {rest}"


def test_a_secret_is_masked_where_it_recurs():
    assert mask(f"--api-key {KEY}\nwrong key {KEY}") == "--api-key ***\nwrong key ***"
    remember({"search.url": f"http://me:{WORD}%21@host", "vllm.args": ["--api-key", KEY, "--dtype", "bfloat16"]})
    assert mask(f"{WORD}! {KEY} bfloat16") == "*** *** bfloat16"


def test_a_document_is_masked_by_its_keys_and_flags():
    document = {"args": ["--api-key", WORD, KEY, "-q", "fp8"], "hub_token": WORD, "eos_token": "</s>", "n": [1, 2.0]}
    assert masked(document) == document | {"args": ["--api-key", "***", "***", "-q", "fp8"], "hub_token": "***"}


def test_a_models_own_text_loses_only_what_is_certainly_a_secret(monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", KEY)
    code = f'login(password="{WORD}")'
    messages = [{"role": "assistant", "content": code}, {"role": "tool", "content": code}]
    record = masked({"completion": f"{code} {KEY}", "extra": {"patch": code}, "messages": messages, "error": code})
    assert (record["completion"], record["extra"]["patch"]) == (f"{code} ***", code)
    assert [message["content"] for message in record["messages"]] == [code, 'login(password="***")']
    assert WORD not in json.dumps(record["error"])


@pytest.mark.parametrize(
    "piece", ["a", "token=", "://a:", "eyJ", "sk-", "password='", "--api-key ", "bearer ", "curl "]
)
def test_masking_long_repetitive_text_does_not_stall(piece):
    """In quadratic time, each of these would take minutes."""
    assert mask(piece * (100_000 // len(piece)) + f"\n\n'\n api_key={KEY}").endswith("api_key=***")
