"""`[verifier]`"""

from whyrl.recipe.table import Part


class Verifier(Part):
    pass
