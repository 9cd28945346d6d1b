"""`[drift]`"""

from whyrl.recipe.table import Part


class Drift(Part):
    pass
