"""What a command's words say: which of them a sweep varies, and which model they name."""

import re

VARYING = re.compile(
    r"""
    \s--[\w-]+(?:=\S*|\s+(?!--|[;&|]|\S+\.(?:py|sh)\b)[^\s;]+)?  # an option and its value
    | \s[12&]?>>?\s?[^\s;&][^\s;]*       # where the output goes
    | (?<!\s-m)\s(?![^\s;]*\.(?:py|sh)\b)  # or a word that is no module or script:
      (?: [+~]{0,2}[\w.@/]+=             # lr=0.2, as Hydra and the shell write it
        | (?:-\w+\s)?-?\.?\d(?!>)        # 0.2, or -b 64
        | [^\s;]*?[_/-]\d                # fold_3
      ) [^\s;]*
    """,
    re.VERBOSE,
)

_WORD = re.compile(r"""[^\s;,:'"]+""")
_NAMES_A_MODEL = re.compile(
    r"(?!.*(?:save|out))[-+]*(?:[\w.-]+[_.-])?(?:model|arch|architecture|backbone|net|encoder|llm)"
    r"(?:[_.-](?:name|id|type|size|path|variant|name.or.path|_target_))?|--allowed-rules"
)
_SIZE = re.compile(  # llama-70b, mixtral-8x7b, opt-350m, vit_large
    r"(?<![a-z\d.])(?:(?:\d{1,3}x)?\d{1,4}(?:\.\d)?b|(?<=[a-z\d][_-])\d{2,4}m"
    r"|nano|tiny|mini|small|base|medium|large|xx?l|huge|giant)(?![a-z\d])"
)
_LONGEST_NAME = 60


def models_named(text: str) -> set[str]:
    """The values of options such as --model, and words for a model's size wherever they stand."""
    text = text.lower()
    words = _WORD.findall(text)
    found = set(_SIZE.findall(text))
    for word, following in zip(words, [*words[1:], ""], strict=False):
        name, equals, value = word.partition("=")
        if not value and (equals or name.startswith("--")):
            value = following
        if value[:1] not in "-$" and _NAMES_A_MODEL.fullmatch(name[-_LONGEST_NAME:]):
            found.add(value)
    return found
