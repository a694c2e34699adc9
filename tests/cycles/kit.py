"""Short ways to write cycles."""

from waypost import WorkflowEdge


def until_visit(source, target, last):
    """An edge that is taken from each of its source's visits before the `last`."""
    return WorkflowEdge(source, target, lambda ctx: ctx.iteration < last)


def at_visit(source, target, *visits):
    return WorkflowEdge(source, target, lambda ctx: ctx.iteration in visits)


def on_reject(source, target):
    return WorkflowEdge(source, target, on_reject=True)


def says(*outputs):
    """Work whose nth visit returns the nth output."""
    return lambda ctx: outputs[ctx.iteration - 1]


def asked(result):
    return [each.node_name for each in result.interrupts]
