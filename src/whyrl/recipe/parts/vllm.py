"""`[vllm]`"""

from whyrl.recipe.table import Part


class Vllm(Part):
    pass
