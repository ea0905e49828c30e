"""Holds a language model's answer to a JSON schema. Needs the `all` extra, and `pip install llguidance`.

python examples/json_output.py [MODEL] [PROMPT]
"""

import json
import sys

import llguidance
import llguidance.numpy

import lowfp_compiler as lowfp

SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 20},
        "population": {"type": "integer", "minimum": 0, "maximum": 10**8},
        "is_capital": {"type": "boolean"},
    },
    "required": ["city", "population", "is_capital"],
    "additionalProperties": False,
}


def held_to(schema, lm):
    """A logits hook for one answer. It is called once for each token, so it can keep the parser's state."""
    tokenizer = llguidance.LLTokenizer(lm.text.tokenizer_json, lm.config.vocabulary, sorted(lm.end_tokens))
    grammar = llguidance.LLMatcher.grammar_from_json_schema(schema, overrides={"whitespace_pattern": " ?"})
    matcher = llguidance.LLMatcher(tokenizer, grammar)
    allowed = llguidance.numpy.allocate_token_bitmask(1, lm.config.vocabulary)

    def hook(ids, logits):
        matcher.consume_tokens(ids[-1:])
        llguidance.numpy.fill_next_token_bitmask(matcher, allowed)
        llguidance.numpy.apply_token_bitmask_inplace(logits, allowed)

    return hook


def main(model="hf:HuggingFaceTB/SmolLM2-135M-Instruct", prompt="Describe Paris in JSON."):
    lm = lowfp.compile_lm(model, "+int8")
    completion = lm.generate(lm.text.chat([{"role": "user", "content": prompt}]), 300, logits_hook=held_to(SCHEMA, lm))
    print(json.dumps(json.loads("".join(completion.stream()))))


if __name__ == "__main__":
    main(*sys.argv[1:])
