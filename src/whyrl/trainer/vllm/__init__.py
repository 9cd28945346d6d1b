"""Rollouts and teachers on vLLM servers, over HTTP. vLLM itself is imported only for its NCCL transfer."""
