"""Which of a tool's allow rules have a say in a request, going by its head."""

from dataclasses import dataclass

from keyhatch.config.globs import Params
from keyhatch.config.policy import Tool
from keyhatch.config.request import Request
from keyhatch.config.rules import AllowRule

type Rules = dict[str, AllowRule]


@dataclass(slots=True)
class Matches:
    """A rule grants only on an exact reading of the path, but restricts on any spelling of it."""

    split: Rules
    decoded: Rules
    concerned: Rules  # those two, and the rules that a lax server would apply

    @property
    def readings(self) -> tuple[Rules, ...]:
        return (self.split,) if self.split.keys() == self.decoded.keys() else (self.split, self.decoded)


def find_matches(tool: Tool, request: Request, params: Params) -> Matches:
    found = Matches({}, {}, {})
    path = request.readings
    for rule, pattern in tool.allow_index.near(request):
        if request.method not in rule.verbs or request.scheme != rule.protocol:
            continue
        shapes = pattern.shapes(params)
        split = shapes.split.matches(path.split)
        same = path.decoded is path.split and shapes.decoded is shapes.split
        decoded = split if same else shapes.decoded.matches(path.decoded)
        if (split or decoded or shapes.resembles(path)) and rule.query_resembles(request, params):
            found.concerned[rule.name] = rule
            if (split or decoded) and rule.grants(request, params):
                if split:
                    found.split[rule.name] = rule
                if decoded:
                    found.decoded[rule.name] = rule
    return found
