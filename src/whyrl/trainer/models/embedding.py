"""E5: a text's embedding is the mean of its tokens' last hidden states, after a prefix that says what the text is."""

import hashlib
import threading
from collections.abc import Sequence

import numpy as np
import torch
import transformers
from transformers import AutoModel, AutoTokenizer

from whyrl.errors import InputError
from whyrl.trainer.models.hardware import pick_device
from whyrl.trainer.models.loading import short_error

MAX_TOKENS = 512  # E5 was trained on no more
BATCH = 64


class E5:
    def __init__(self, name: str, device: str) -> None:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        try:
            self.tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
            self.model, report = AutoModel.from_pretrained(
                name, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
            )
        except Exception as error:  # the hub and the tokenizers raise many kinds
            raise InputError(
                f"search.encoder: cannot open `{name}`: {short_error(error)}\nGive an E5 model's hub id or folder."
            ) from None
        lacks_weights = any(not key.startswith("pooler.") for key in report["missing_keys"])
        if lacks_weights or type(self.model.config) not in transformers.MODEL_FOR_MASKED_LM_MAPPING:
            raise InputError(f"search.encoder: `{name}` is not a whole BERT-like encoder. Try intfloat/e5-small-v2.")
        self.model.eval()
        self.device, self.lock = pick_device(device), threading.Lock()
        self.limit = min(MAX_TOKENS, getattr(self.model.config, "max_position_embeddings", MAX_TOKENS))
        digest = hashlib.sha256(repr(sorted(self.tokenizer.get_vocab().items())).encode())
        for key, weight in self.model.named_parameters():
            if not key.startswith("pooler."):  # unused, and random where the checkpoint has none
                digest.update(weight.detach().contiguous().numpy())
        self.identity = digest.hexdigest()

    def query(self, text: str) -> np.ndarray:  # [1, width]
        """Embed one query alone, on the CPU: the result must not depend on a batch, and the policy has the GPU."""
        with self.lock:  # a fast tokenizer cannot be shared
            return self.embed([f"query: {text}"])

    def passages(self, texts: Sequence[str]) -> np.ndarray:  # [texts, width]
        order = sorted(range(len(texts)), key=lambda index: len(texts[index]))  # so that little is padding
        prefixed = [f"passage: {texts[index]}" for index in order]
        with self.lock:
            self.model.to(self.device)
            try:
                batches = [self.embed(prefixed[start : start + BATCH]) for start in range(0, len(texts), BATCH)]
            finally:
                self.model.cpu()
        return np.concatenate(batches)[np.argsort(order)]

    @torch.inference_mode()
    def embed(self, texts: list[str]) -> np.ndarray:  # [texts, width]
        inputs = self.tokenizer(texts, max_length=self.limit, truncation=True, padding=True, return_tensors="pt")
        hidden = self.model(**inputs.to(self.model.device)).last_hidden_state  # [texts, tokens, width]
        summed = (hidden * inputs["attention_mask"][..., None]).sum(1)  # normalizing makes this as good as the mean
        return torch.nn.functional.normalize(summed, dim=-1).cpu().numpy()
