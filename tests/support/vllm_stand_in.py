"""This fake of vLLM 0.32 on loopback has its routes, fields and pitfalls, and serves a tiny transformers model."""

import base64
import copy
import functools
import io
import json
import pickle
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

import numpy as np
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, TopPLogitsWarper

HANDED_OVER = {}  # what prefill servers hold for others to fetch, by ticket
COMPUTING = threading.RLock()  # transformers changes global state while it loads a model


@functools.cache
def stock_model(folder, dtype):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)


stock_tokenizer = functools.cache(AutoTokenizer.from_pretrained)


class Refused(Exception):
    """The server rejects a request. The arguments are the status and the message."""


class VllmHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, route = self.server, urlsplit(self.path).path
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "{}")
        query = dict(parse_qsl(urlsplit(self.path).query))
        server.calls.append((route, body | query))
        try:
            with COMPUTING:
                server.hooks.get(route, lambda _: None)(body)
                if server.is_dead:
                    return
                if not (answer := getattr(server, route.strip("/").replace("/", "_"), None)):
                    raise Refused(404, "Not Found")
                status, reply = 200, answer(**body | (query if route in ("/sleep", "/wake_up") else {}))
        except Refused as refusal:
            status, reply = refusal.args[0], {"error": {"message": refusal.args[1]}}
        with suppress(OSError):  # the client may have given up
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

    do_GET = do_POST

    def log_message(self, *_):
        pass


class StandIn(ThreadingHTTPServer):
    """`hooks[route](body)` runs first. It may raise `Refused`, set `is_dead`, or call `restart`."""

    request_queue_size = 256

    def __init__(self, folder, dtype=torch.float32, mode="processed_logprobs", connector=None, context=256):
        super().__init__(("127.0.0.1", 0), VllmHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.folder, self.dtype, self.mode, self.connector, self.context = folder, dtype, mode, connector, context
        self.tokenizer, self.calls, self.hooks, self.fetched = stock_tokenizer(folder), [], {}, 0
        self.restart()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def restart(self):
        self.model = copy.deepcopy(stock_model(self.folder, self.dtype))
        self.adapters, self.label, self.cache = {}, "default", {}
        self.is_dead = self.is_paused = False
        self.sleeping, self.arriving = set(), None

    @property
    def is_asleep(self):
        return bool(self.sleeping)

    def bodies(self, route="/v1/completions"):
        return [body for called, body in self.calls if called == route]

    def sampled(self):
        return [body for body in self.bodies() if "cache_salt" in body]

    @torch.no_grad()
    def v1_completions(self, model, prompt, max_tokens, temperature, **asked):
        if self.is_paused or self.is_asleep:
            raise Refused(500, "vLLM would hang here")
        if model not in (str(self.folder), *self.adapters):
            raise Refused(404, f"The model `{model}` does not exist.")
        if len(prompt) + max_tokens > self.context:
            raise Refused(400, f"This model's maximum context length is {self.context} tokens.")
        network = self.adapters.get(model, self.model)
        if "prompt_logprobs" in asked:
            return {"choices": [self.read(network, prompt, asked["prompt_logprobs"])]}

        def logits_after(ids):  # a cache that outlives new weights, as vLLM's does
            key = (model, asked.get("cache_salt"), *ids)
            if key not in self.cache:
                self.cache[key] = network(torch.tensor([ids]), use_cache=False).logits[0, -1].float()
            return self.cache[key]

        handover, ticket = asked.get("kv_transfer_params") or {}, None
        if handover.get("do_remote_decode") and self.connector:
            ticket = {"do_remote_prefill": True, "remote_request_id": f"{self.url}/{len(self.calls)}/{id(asked)}"}
            HANDED_OVER[ticket["remote_request_id"]] = (logits_after(prompt), asked)
        ids, logprobs, generator = [], [], torch.Generator().manual_seed(asked["seed"])
        stops = asked.get("stop_token_ids", []) + ([] if asked.get("ignore_eos") else [self.tokenizer.eos_token_id])
        listed = []

        def has_stopped():
            text = self.tokenizer.decode(ids, skip_special_tokens=asked.get("skip_special_tokens", True))
            return ids[-1] in stops or any(string in text for string in asked.get("stop", ()))

        while len(ids) < max_tokens and not (ids and has_stopped()):
            is_fetched = handover.get("do_remote_prefill") and not ids
            self.fetched += bool(is_fetched)
            raw = HANDED_OVER.pop(handover["remote_request_id"])[0] if is_fetched else logits_after(prompt + ids)
            logits = raw / (temperature or 1)
            if top_k := asked.get("top_k", 1):  # the checkpoint's default, as it were
                logits = logits.where(logits >= logits.topk(top_k).values[-1], -torch.inf)
            if asked.get("top_p", 1) < 1:
                logits = TopPLogitsWarper(asked["top_p"])(None, logits[None])[0]
            ids.append(
                int(torch.multinomial(logits.softmax(0), 1, generator=generator) if temperature else raw.argmax())
            )
            reported = (logits if self.mode == "processed_logprobs" else raw).log_softmax(0).clamp(min=-9999.0)
            logprobs.append(reported[ids[-1]].item())
            top = reported.topk(asked.get("logprobs") or 0)
            listed.append(dict(zip(top.indices.tolist(), top.values.tolist(), strict=True)) | {ids[-1]: logprobs[-1]})
        choice = {"token_ids": ids, "prompt_token_ids": prompt, "logprobs": {"token_logprobs": logprobs}}
        choice["logprobs"]["top_logprobs"] = listed
        choice |= {"finish_reason": "stop" if has_stopped() else "length"}
        choice |= {"routed_experts": self.routes(network, prompt + ids[:-1])}
        return {"choices": [choice], "kv_transfer_params": ticket}

    def read(self, network, prompt, top_k):
        if top_k > 20:
            raise Refused(400, f"Requested prompt logprobs of {top_k}, which is greater than max allowed: 20")
        rows = network(torch.tensor([prompt]), use_cache=False).logits[0, :-1].float()
        rows = rows if "logits" in self.mode else rows.log_softmax(-1)
        places = [
            {id: {"logprob": row[id].item()} for id in (token, *row.topk(top_k).indices.tolist())}
            for token, row in zip(prompt[1:], rows, strict=True)
        ]
        return {"finish_reason": "length", "prompt_logprobs": [None, *places]}

    def routes(self, network, ids):
        """Dense layers are there too, as zeros."""
        config = network.config
        if config.model_type != "qwen3_moe":
            return None
        logits = iter(network(torch.tensor([ids]), output_router_logits=True).router_logits)
        routes = np.zeros((len(ids), config.num_hidden_layers, config.num_experts_per_tok), np.uint8)
        for layer in sorted(set(range(config.num_hidden_layers)) - set(config.mlp_only_layers)):
            routes[:, layer] = next(logits).topk(config.num_experts_per_tok).indices
        np.save(file := io.BytesIO(), routes)
        return base64.b64encode(file.getvalue()).decode()

    def collective_rpc(self, method, kwargs):
        assert method == "reload_weights" and self.is_paused and not self.is_asleep
        files = sorted(Path(kwargs["weights_path"]).glob("*.safetensors"))
        self.take({name: tensor.clone() for file in files for name, tensor in load_file(file).items()})

    def take(self, weights):
        """vLLM passes over names that it does not know. Here they are an error."""
        if weights.keys() != load_file(Path(self.folder) / "model.safetensors").keys():
            raise Refused(500, "these are not the checkpoint's tensors")
        if weights.keys() == self.model.state_dict().keys():
            self.model.load_state_dict(weights)
            return
        self.model = type(self.model).from_pretrained(  # which fuses the experts
            None, config=self.model.config, state_dict=weights, dtype=self.dtype
        )

    def v1_load_lora_adapter(self, lora_name, lora_path):
        from peft import PeftModel

        self.adapters[lora_name] = PeftModel.from_pretrained(copy.deepcopy(self.model), lora_path)

    def v1_unload_lora_adapter(self, lora_name):
        if not self.adapters.pop(lora_name, None):
            raise Refused(404, "no such adapter")

    def server_info(self):
        config = {
            "model_config": {"quantization": None},
            "cache_config": {"cache_dtype": "auto"},
            "lora_config": {"max_lora_rank": 16},
            "weight_transfer_config": {"backend": "nccl"},
            "aux_output_config": {"enable_return_routed_experts": True},
            "kv_transfer_config": self.connector and {"kv_connector": self.connector},
        }
        return {"vllm_config": config, "vllm_env": {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": True}}

    def v1_models(self):
        return {"data": [{"id": str(self.folder), "root": str(self.folder), "max_model_len": self.context}]}

    def detokenize(self, model, tokens):
        return {"prompt": self.tokenizer.decode(tokens)}

    def reset_prefix_cache(self):
        self.cache = {}
        return {"success": True}

    def update_weight_version(self, new_version):
        self.label = new_version

    def weight_info(self):
        return {"weight_version": self.label}

    def health(self):
        pass

    def pause(self):
        self.is_paused = True

    def resume(self):
        self.is_paused = False

    def sleep(self, level):
        self.sleeping = {"weights", "kv_cache"}
        for weight in self.model.parameters() if level == "2" else ():
            weight.data.fill_(torch.nan)

    def wake_up(self, tags=None):
        self.sleeping -= {tags} if tags else set(self.sleeping)

    def init_weight_transfer_engine(self, init_info):
        assert init_info == {"packed": False}

    def start_weight_update(self):
        assert "weights" not in self.sleeping
        self.arriving = {}

    def update_weights(self, update_info):
        handles = pickle.loads(base64.b64decode(update_info["ipc_handles_pickled"]))
        self.arriving |= {name: handle["cpu"][0] for name, handle in zip(update_info["names"], handles, strict=True)}

    def finish_weight_update(self):
        self.take(self.arriving)
