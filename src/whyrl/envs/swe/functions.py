"""The small functions into which `builtin:bugs` puts its bugs.

`{+|-|*}` is a place that should read `+`, and may be spoilt to `-` or `*`. The arguments are `a` and `b`, which are
numbers, `xs`, a list of them, and `s`, a word. No held-out function is trained on, under any name.
"""

TRAIN = (
    "def add(a, b):\n    return a {+|-|*} b",
    "def subtract(a, b):\n    return a {-|+|*} b",
    "def multiply(a, b):\n    return a {*|+|-} b",
    "def double(a):\n    return a {*|+|-} 2",
    "def square(a):\n    return a {*|+|-} a",
    "def increment(a):\n    return a {+|-|*} 1",
    "def minus_two(a):\n    return a {-|+|*} 2",
    "def remainder(a, b):\n    return a {%|+|*} b",
    "def larger(a, b):\n    return {max|min}(a, b)",
    "def smallest(xs):\n    return {min|max|sum}(xs)",
    "def total(xs):\n    return {sum|max|len}(xs)",
    "def size(xs):\n    return {len|sum|max}(xs)",
    "def is_less(a, b):\n    return a {<|>} b",
    "def is_big(a):\n    return a {>|<} 5",
    "def is_even(a):\n    return a % 2 {==|!=} 0",
    "def shout(s):\n    return s.{upper|lower|title}()",
    "def quiet(s):\n    return s.{lower|upper}()",
    "def first(xs):\n    return xs[{0|1|2}]",
    "def product(xs):\n    p = {1|0}\n    for x in xs:\n        p {*|+}= x\n    return p",
    "def sum_to(a):\n    t = {0|1}\n    for i in range(a):\n        t {+|-}= i\n    return t",
    "def distance(a, b):\n    if a {>|<} b:\n        return a - b\n    return b - a",
    "def cap(a):\n    if a {>|<} 5:\n        return 5\n    return a",
    "def spread(xs):\n    top = {max|sum}(xs)\n    return top {-|+} min(xs)",
    "def count_odd(xs):\n    n = {0|3}\n    for x in xs:\n        n {+|-}= x % 2\n    return n",
)
HELD_OUT = (
    "def triple(a):\n    return a {*|+|-} 3",
    "def decrement(a):\n    return a {-|+|*} 1",
    "def plus_ten(a):\n    return a {+|-|*} 10",
    "def smaller(a, b):\n    return {min|max}(a, b)",
    "def largest(xs):\n    return {max|min|sum}(xs)",
    "def is_greater(a, b):\n    return a {>|<} b",
    "def is_odd(a):\n    return a % 2 {!=|==} 0",
    "def title_case(s):\n    return s.{title|upper|lower}()",
    "def second(xs):\n    return xs[{1|0|2}]",
    "def power_of_two(a):\n    p = {1|0}\n    for i in range(a):\n        p {*|+}= 2\n    return p",
    "def at_least(a, b):\n    if a {<|>} b:\n        return b\n    return a",
    "def sum_squares(xs):\n    t = {0|1}\n    for x in xs:\n        t {+|-}= x * x\n    return t",
)
