"""Words that one of Windows' shells, or the C library's parser, would take for more than text."""

ONE_LINE = [
    "plain",
    "",
    "two words",
    'say "hi"',
    '" & echo x > made.txt & "',
    "a&b|c<d>e^f(g)",
    "%PATH%",
    "100% of !PATH! %1",
    "$env:PATH `n $(exit 3)",
    "it's \u2018curved\u2019",
    "C:\\a folder\\",
    'slash\\"quote',
    "--",
    "-x.y:z",
    "@list; a,b",
    "naïve 模型",
]
WORDS = [*ONE_LINE, "two\nlines"]
