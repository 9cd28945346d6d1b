"""An OpenAI-compatible chat endpoint on loopback, through which an agent that owns its loop calls the policy.

This package moves messages. `trainer/rollout/agent_runner.py` answers them, and records the tokens.
"""
