"""`[search]`"""

from whyrl.recipe.table import Part


class Search(Part):
    pass
