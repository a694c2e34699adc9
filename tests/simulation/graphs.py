"""The form of a graph, worked out slowly and apart from the library's own `Topology`."""

import functools


def _reach(name, onward):
    """The steps that one or more edges lead to."""
    found, queue = set(), [name]
    for each in queue:
        new = set(onward(each)) - found
        found |= new
        queue += new
    return found


@functools.lru_cache(maxsize=256)
def _walk(plan):
    """The steps as a walk from the entrypoints finds them, and the edges that lead back to one that it has not left."""
    found, closing = [], set()

    def go(name, way):
        found.append(name)
        for edge in sorted(plan.vertices[name].outgoing, key=lambda edge: edge.on_error or edge.on_reject):
            if edge.target in (*way, name):
                closing.add(edge.id)
            elif edge.target not in found:
                go(edge.target, (*way, name))

    for name in plan.entrypoints:
        go(name, ())
    return found, closing


def closes(plan, edge):
    return edge.id in _walk(plan)[1]


def holds_for_gates(plan, edge):
    return not edge.on_reject and not closes(plan, edge)


@functools.lru_cache(maxsize=4096)
def guarded_by(plan, name):
    return _reach(name, lambda each: (e.target for e in plan.vertices[each].outgoing if holds_for_gates(plan, e)))


def components(plan, names, without_edges_to=None):
    """Each single step, and each cycle with its head, after all that lead to it."""

    def onward(name):
        return {edge.target for edge in plan.vertices[name].outgoing}.intersection(names) - {without_edges_to}

    reach = {name: _reach(name, onward) for name in names}
    in_order = [name for name in _walk(plan)[0] if name in names]
    groups = {
        name: [other for other in in_order if other == name or (other in reach[name] and name in reach[other])]
        for name in in_order
    }
    firsts = [name for name in in_order if groups[name][0] == name]
    for name in sorted(firsts, key=lambda name: -len(reach[name] | {name})):
        yield groups[name], name if name in reach[name] else None
