"""What `replace_attention` did."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Report:
    """`replaced` counts calls. `left` maps each remaining call's node and module to the reason."""

    replaced: int
    left: dict[str, str]

    def __str__(self) -> str:
        found = self.replaced + len(self.left)
        if found == 0:
            return (
                "custom-sdpa replaced 0 attention calls: the program has no "
                "scaled_dot_product_attention. Either the model computes attention by hand, or "
                "the program has been decomposed already."
            )
        lines = [f"custom-sdpa replaced {self.replaced} of {found} attention calls"]
        return "\n".join(lines + [f"  left {call}: {why}" for call, why in self.left.items()])
