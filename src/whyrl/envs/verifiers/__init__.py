"""Task sets of the verifiers library run here, through the chat endpoint and in whyrl's sandbox.

Its modules import that library, which is an extra. The library's defaults are a cloud's machines and models, so
`confinement.py` replaces the functions by which it reaches them.
"""
