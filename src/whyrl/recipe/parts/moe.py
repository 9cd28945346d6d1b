"""`[moe]`"""

from whyrl.recipe.table import Part


class Moe(Part):
    pass
