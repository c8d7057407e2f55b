"""Teach Bridge an architecture from outside the package, and prove it right.

Phi-3 computes what Mistral does, but stores its projections fused.

python examples/add_a_family.py MODEL
"""

import dataclasses
import sys

from bridge import Decoder, Family, register_family
from bridge.models.tables import decoder_table
from bridge.preflight.verify import recipe, verify
from bridge.weights.table import Part


def describe_phi3(hf):
    return Decoder(hf, windows=(hf["sliding_window"],) * hf["num_hidden_layers"])


def phi3_table(decoder):
    """Llama's table, with each group of projections read from the rows of one tensor."""

    def fuse(rule):
        if len(rule.parts) == 1:
            return rule
        name = rule.parts[0].name.replace("q_proj", "qkv_proj").replace("gate_proj", "gate_up_proj")
        shape = (sum(part.shape[0] for part in rule.parts), decoder.hf["hidden_size"])
        parts, row = [], 0
        for part in rule.parts:
            parts.append(Part(name, shape, rows=range(row, row := row + part.shape[0])))
        return rule._replace(parts=parts)

    table = decoder_table(decoder)
    return dataclasses.replace(table, rules=[fuse(rule) for rule in table.rules])


register_family(Family("Phi3ForCausalLM", "phi3", describe_phi3, phi3_table))

if __name__ == "__main__":
    config = recipe()
    config.model.hf_path = sys.argv[1]
    print(verify(config))
