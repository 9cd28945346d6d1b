"""`[parallel]`"""

from whyrl.recipe.table import Part


class Parallel(Part):
    pass
