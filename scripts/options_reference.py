"""Prints the body of docs/options.md, from the declarations of the options."""

from dsx.options.keywords import COMPILER_OPTIONS, KEYWORDS

print("""
The keywords of `dsx.compile`, and the flags of `dsx-opt`. `dsx plan` takes the flags of
those that are keywords too. An unknown option, or one that cannot apply, is an error.
`config=` takes [a DeepSpeed file or dict](from-deepspeed.md) that sets options.

| Keyword | Flag | Meaning | More |
|---|---|---|---|""")
for name, (_, help, page, *_) in (COMPILER_OPTIONS | KEYWORDS).items():
    has_flag = name in COMPILER_OPTIONS and COMPILER_OPTIONS[name].help
    keyword = f"`{name}`" if name in KEYWORDS else ""
    flag = f"`--{name.replace('_', '-')}`" if has_flag else ""
    link = f"[{page.partition('.')[0]}]({page})" if page else ""
    if help:
        print(f"| {keyword} | {flag} | {help} | {link} |")
print("""
`--zero1`, `--zero2` and `--zero3` are short for `--zero`. `dsx-opt` also has
`--dump-dir`, `--cluster` and [`--auto`](planning.md#autotrue).""")
