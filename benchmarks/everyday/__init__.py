"""How the bundled `everyday` model is made and scored.

captions.jsonl is model-labelled: a language model that saw each picture of `scenes` and of
`objects`' training split wrote three captions of it.
"""
