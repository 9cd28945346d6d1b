"""`[swe]`"""

from whyrl.recipe.table import Part


class Swe(Part):
    pass
