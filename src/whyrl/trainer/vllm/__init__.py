"""This package runs rollouts and teachers on vLLM servers over HTTP. It imports vLLM only for the NCCL transfer."""
